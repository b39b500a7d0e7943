"""The binder, which checks arguments against a kernel's signature for jobs, maps, chains, graphs and the client."""

import contextlib
from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from aiogpu.arrays.data import ArrayArgument, BaseData
from aiogpu.arrays.interop import GpuArray, is_array
from aiogpu.base.arguments import ALIGNMENT, Access, Out, holds_only_numbers
from aiogpu.base.errors import ArgumentError
from aiogpu.base.ordering import Node
from aiogpu.base.state import ENDED
from aiogpu.kernels.signature import Parameter, Signature


class Binder:
    """The fast check of a kernel's plain arguments, by row or by column.

    Plain arguments are scalars, `Data`, and small inputs and `out` arrays, each of just the parameter's type. Nearly
    all jobs have no others. Whatever the binder declines is left to `fit`, which also says what is wrong with it.
    """

    __slots__ = ("_data_type", "parameters", "pointers", "polls")

    def __init__(self, signature: Signature, data_type: type[BaseData], *, polls: bool = False) -> None:
        self._data_type = data_type  # An exact type is quicker to test than a base class.
        self.parameters = signature.parameters
        self.pointers = tuple(each.position for each in self.parameters if each.is_pointer)
        self.polls = polls  # whether it may watch a pinned array change, or the host watch it write one

    def bind_row(
        self,
        arguments: Sequence[Any],
        owner: object,
        node: Node | None,
        room: int,
        takes_inputs: bool,
        copies_inputs: bool = True,
    ) -> list[Any] | None:
        """Returns one job's arguments with the state for each `Data`, and the bytes for each input, or else None.

        The `Data` must be `owner`'s, and the arrays fit in `room` bytes. `node` is ordered by each `Data` as it is
        reached. Without `copies_inputs`, an input stays as it is, as a `GpuArray` always does. It is one flat loop,
        since a call for each argument would add a tenth to a job's cost.
        """
        if len(arguments) != len(self.parameters):
            return None
        row = [*arguments]
        for parameter in self.parameters:
            argument = row[parameter.position]
            kind = type(argument)
            if kind is int:
                if parameter.low <= argument <= parameter.high:
                    continue
            elif kind is self._data_type:
                row[parameter.position] = state = argument.state
                if state.dtype is not parameter.array_dtype or state.plain_for is not owner:
                    return None
                history = state.history
                if node is None:
                    continue
                if (
                    parameter.writes
                    and not history.readers
                    and (last := history.writer).state is ENDED
                    and not last.failures
                ):
                    history.writer = node
                else:
                    history.record(node, parameter.mode)
                continue
            elif kind is float:
                if abs(argument) <= parameter.float_limit:
                    continue
            elif kind is ndarray or kind is Out:
                room -= argument.nbytes + ALIGNMENT
                if room < 0 or argument.dtype is not parameter.array_dtype:
                    return None
                if kind is ndarray:
                    if parameter.writes or not takes_inputs or (self.polls and argument.base is not None):
                        return None
                    if copies_inputs:
                        row[parameter.position] = argument.tobytes()
                continue
            elif kind is GpuArray:
                is_usable = argument.strides is None and (argument.is_writable or not parameter.writes)
                if is_usable and argument.dtype is parameter.array_dtype and not argument.address % parameter.alignment:
                    continue
            if not (converted := _scalars(parameter, (argument,))):
                return None
            row[parameter.position] = converted[0]
        return row

    def bind_columns(self, columns: Sequence[Sequence[Any]], owner: object) -> list[Sequence[Any]] | None:
        """As `bind_row`, for many jobs that take only scalars and `Data`. It orders nothing."""
        if len(columns) != len(self.parameters):
            return None
        bound: list[Sequence[Any]] = []
        for parameter, column in zip(self.parameters, columns, strict=True):
            if parameter.is_pointer:
                dtype, data_type = parameter.array_dtype, self._data_type
                states = [each.state for each in column if type(each) is data_type]
                bound.append([state for state in states if state.dtype is dtype and state.plain_for is owner])
            elif len(column) == 1 and type(column[0]) is int and parameter.low <= column[0] <= parameter.high:
                bound.append(column)
            else:
                bound.append(_scalars(parameter, column))
            if len(bound[-1]) < len(column):
                return None
        return bound

    def pack_columns(self, columns: Sequence[Sequence[Any]], count: int, home: object) -> list[Any] | None:
        """Returns `count` rows, with an address for each `Data`. None unless every pointer is `Data` that is at `home`.

        A column has `count` items, or one for all the rows. This is twice as fast as packing row by row.
        """
        packed = [*columns]
        for position in self.pointers:
            try:
                packed[position] = [data.address for data in columns[position] if data.home is home]
            except AttributeError:  # It is an input's bytes, or an `out` array.
                return None
            if len(packed[position]) < len(columns[position]):
                return None
        return (
            list(zip(*(each if len(each) == count else [*each] * count for each in packed), strict=True))
            or [()] * count
        )


def fit(parameter: Parameter, value: Any) -> Any:
    """Checks any argument, and raises `ArgumentError` if it does not fit.

    Returns an `ArrayArgument` as it is, a list as a new read-only array, and anything else as the value to pack.
    """
    if parameter.is_pointer and isinstance(value, list | tuple):
        array = parameter.to_array(value)
        array.flags.writeable = False
        return array
    if not isinstance(value, ArrayArgument):
        return parameter.convert(value)
    if not parameter.is_pointer and (values := value.host_values()) is not None:
        return parameter.convert(values)
    if not parameter.is_pointer and value.feeds_scalars and value.shape == ():
        parameter.check_feed(value.dtype)
    elif value.dtype is not parameter.array_dtype:
        parameter.check_array(value.dtype, value.nbytes)
        if value.start % parameter.alignment:
            raise ArgumentError(
                f"the view for {parameter.name} starts at byte {value.start:,} of its array, "
                f"but {parameter.type_name} needs a multiple of {parameter.alignment}"
            )
    return value


def lists_arrays(argument: object) -> bool:
    """Whether an argument is a list or tuple that has arrays in it, at any depth."""
    argument = argument.target if type(argument) is Access else argument
    if type(argument) is Out or not isinstance(argument, list | tuple) or holds_only_numbers(argument):
        return False
    return any(is_array(each) or lists_arrays(each) for each in argument)


def _scalars(parameter: Parameter, values: Sequence[Any]) -> list[Any]:
    """Converts scalar arguments, or returns none of them. Arrays are declined: a job may have yet to write them."""
    if not parameter.is_pointer and (holds_only_numbers(values) or not lists_arrays(values)):
        with contextlib.suppress(ArgumentError):
            return [*map(parameter.convert, values)]
    return []
