"""Conversion between the values that functions take and return, and their wire format.

Numbers, strings, bytes, lists and dictionaries stand for themselves. Anything else is a marker, which is a dictionary
with one key that starts with "$".
"""

import base64
import binascii
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from aiogpu.base.containers import is_container
from aiogpu.base.errors import ArgumentError
from aiogpu.base.values import show

MOST_DEPTH = 64

Convert = Callable[[Any], Any]

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_NUMBERS = {dtype.name: dtype.type for dtype in map(np.dtype, "?BHILbhilefd")}


def pack_value(value: Any, other: Convert, is_exact: bool = False, depth: int = 0) -> Any:
    """Returns the wire form of a value, which shares no container with it. `other` converts each other leaf.

    With `is_exact`, a named tuple is such a leaf, since it would arrive without its names, and a NumPy number keeps its
    dtype, on which the dtype of a result may depend.
    """
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.generic) and value.dtype.kind in "biufSU":
        keeps_dtype = is_exact and value.dtype.name in _NUMBERS
        return {"$number": [value.dtype.name, value.item()]} if keeps_dtype else value.item()
    if isinstance(value, int | float | str | bytes | bytearray):
        return bytes(value) if isinstance(value, bytes | bytearray) else value
    if (
        not isinstance(value, list | tuple | dict)
        or not is_container(value)
        or (is_exact and hasattr(value, "_fields"))
    ):
        return other(value)
    depth = _deeper(depth)
    if not isinstance(value, dict):
        is_flat = _SCALARS.issuperset(map(type, value))
        items = [*value] if is_flat else [pack_value(each, other, is_exact, depth) for each in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if all(isinstance(key, str) and not key.startswith("$") for key in value):
        return {key: pack_value(each, other, is_exact, depth) for key, each in value.items()}
    return {"$dict": [[_key(key), pack_value(each, other, is_exact, depth)] for key, each in value.items()]}


def unpack_value(value: Any, markers: Mapping[str, Convert], leaf: Convert | None = None, depth: int = 0) -> Any:
    """The reverse of `pack_value`. `markers` convert those that stand for arrays, and `leaf` each scalar."""
    if type(value) in _SCALARS:
        return value if leaf is None else leaf(value)
    if type(value) is list:
        depth = _deeper(depth)
        if leaf is None and _SCALARS.issuperset(map(type, value)):
            return value
        return [unpack_value(each, markers, leaf, depth) for each in value]
    if type(value) is not dict:
        raise ArgumentError(f"a function takes no value such as {show(value)}")
    if all(type(key) is str and not key.startswith("$") for key in value):
        return {key: unpack_value(each, markers, leaf, _deeper(depth)) for key, each in value.items()}
    (name, content), *others = value.items()
    match None if others else name, content:
        case "$tuple", list():
            return tuple(unpack_value(content, markers, leaf, depth))
        case "$dict", list() if all(type(each) is list and len(each) == 2 for each in content):
            return {_key(key): unpack_value(each, markers, leaf, _deeper(depth)) for key, each in content}
        case "$number", [str() as dtype, int() | float() as number] if dtype in _NUMBERS:
            return _to_number(dtype, number)
        case "$bytes", str():
            return _from_base64(content)
        case str(), int() if name in markers:
            return markers[name](content)
    known = ", ".join(("$tuple", "$dict", "$bytes", "$number", *markers))
    raise ArgumentError(f"expected string keys that do not start with $, or just one of {known}, got {show(value)}")


def pack_result(value: Any, arrays: list[Any]) -> Any:
    """Encodes a function's result. Its arrays are appended to `arrays`, and replaced by `{"$output": index}`.

    An array of objects, such as strings, goes as nested lists.
    """

    def output(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
            return pack_value(leaf.tolist(), _refuse)
        if not hasattr(leaf, "__dlpack__") and not isinstance(leaf, np.generic):
            _refuse(leaf)
        arrays.append(leaf)
        return {"$output": len(arrays) - 1}

    return pack_value(value, output)


def _refuse(leaf: Any) -> NoReturn:
    raise ArgumentError(f"the function returned {show(leaf)}, which cannot be sent to a client")


def unpack_result(value: Any, output: Callable[[int], Any], leaf: Convert | None = None) -> Any:
    if type(value) is dict and "$output" in value:  # the usual result
        return output(value["$output"])
    return unpack_value(value, {"$output": output}, leaf)


def _deeper(depth: int) -> int:
    if depth >= MOST_DEPTH:
        raise ArgumentError(f"lists, tuples and dictionaries can be sent only if they nest at most {MOST_DEPTH} deep")
    return depth + 1


def _key(key: Any) -> Any:
    if not isinstance(key, str) and type(key) is not int:
        raise ArgumentError(f"a dictionary can be sent only if its keys are strings or integers, got {show(key)}")
    return key


def _to_number(dtype: str, number: float) -> Any:
    try:
        return _NUMBERS[dtype](number)
    except (OverflowError, ValueError):
        raise ArgumentError(f"{dtype} cannot hold {show(number)}") from None


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (binascii.Error, ValueError):
        raise ArgumentError(f"$bytes takes base64, got {show(text)}") from None
