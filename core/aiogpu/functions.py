"""Python functions that have a name, state, a batch size or declared tensors."""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import DTypeLike

from aiogpu.arguments import integer, layout, seconds
from aiogpu.errors import ArgumentError
from aiogpu.kernels.values import show

Declared = Mapping[str, tuple[int | Sequence[int], DTypeLike]]


class Tensor(NamedTuple):
    shape: tuple[int, ...]  # with -1 for any length
    dtype: np.dtype[Any]


class FunctionOptions(TypedDict, total=False):
    name: str | None
    setup: Callable[[], Any] | None
    max_batch: int | None
    max_wait: float
    inputs: Declared | None
    outputs: Declared | None


class Function:
    """What `aiogpu.function` makes. Called directly, it is the plain function."""

    def __init__(
        self,
        body: Callable[..., Any],
        name: str | None = None,
        setup: Callable[[], Any] | None = None,
        max_batch: int | None = None,
        max_wait: float = 0.005,
        inputs: Declared | None = None,
        outputs: Declared | None = None,
    ) -> None:
        if not callable(body) or not (setup is None or callable(setup)):
            raise ArgumentError(f"a function and its setup must be callable, got {show(body)} and {show(setup)}")
        functools.update_wrapper(self, body)
        self.body = body
        self.name = name or name_of(body)
        self.setup = setup
        self.max_batch = 0 if max_batch is None else integer("max_batch", max_batch, 1)
        self.max_wait = 0.0 if max_wait == 0 else seconds("max_wait", max_wait)
        self.inputs, self.outputs = self._tensors(inputs or {}), self._tensors(outputs or {})
        if bool(self.inputs) != bool(self.outputs):
            raise ArgumentError(f"{self.name} must declare both its inputs and its outputs, or neither")
        self._setting_up = threading.Lock()

    def _tensors(self, declared: Declared) -> dict[str, Tensor]:
        tensors = {}
        for name, pair in declared.items():
            if not isinstance(name, str) or not isinstance(pair, tuple | list) or len(pair) != 2:
                raise ArgumentError(f"a tensor is declared as name: (shape, dtype), got {show(name)}: {show(pair)}")
            lengths = pair[0] if isinstance(pair[0], Sequence) else [pair[0]]
            shape = tuple(integer(f"each length of {name}", length, -1) for length in lengths)
            if self.max_batch and shape[:1] != (-1,):
                raise ArgumentError(f"{self.name} is batched, so the shape of {name} must start with -1, got {shape}")
            tensors[name] = Tensor(shape, layout((), pair[1]).dtype)
        return tensors

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.body(*args, **kwargs)

    def __set_name__(self, owner: type, name: str) -> None:
        if getattr(self.body, "__qualname__", None) == f"{owner.__qualname__}.{name}":
            raise ArgumentError(f"the method {name} would get no self; wrap it once it is bound: function(it.{name})")

    def __repr__(self) -> str:
        return f"<Function {self.name}>"

    def bind(self, states: "States", settle: Callable[[], object]) -> Callable[..., Any]:
        """With the state of one device. `settle` waits for the setup's work, since other streams will use it."""
        if self.setup is None:
            return self.body
        if self not in states:
            with self._setting_up:
                if self not in states:
                    state = self.setup()
                    settle()
                    states[self] = state
        return functools.partial(self.body, states[self])


States = weakref.WeakKeyDictionary[Function, Any]  # what each `setup` has built, for as long as its function lives


@overload
def function(body: Callable[..., Any], /) -> Function: ...
@overload
def function(**options: Unpack[FunctionOptions]) -> Callable[[Callable[..., Any]], Function]: ...
def function(body: Any = None, /, **options: Unpack[FunctionOptions]) -> Any:
    """Names a function. `setup` runs once on each device, and what it returns is the function's first argument.

    With `max_batch`, concurrent calls are stacked along their first axis, up to that many rows, and none is held back
    for more than `max_wait` seconds. `inputs` and `outputs` map names to `(shape, dtype)`, for a server's `/v2`.
    """
    return functools.partial(Function, **options) if body is None else Function(body, **options)


def name_of(work: object) -> str:
    return work.name if isinstance(work, Function) else getattr(work, "__name__", None) or type(work).__name__
