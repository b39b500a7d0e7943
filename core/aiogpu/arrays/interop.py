"""Arrays of other libraries, as NumPy arrays or as descriptions of GPU memory."""

import contextlib
import ctypes
import functools
import importlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.readonly_guard import from_cpu_tensor
from aiogpu.backends.interface import GpuArray as GpuArray
from aiogpu.base.arguments import refuse_mask
from aiogpu.base.errors import ArgumentError
from aiogpu.base.libraries import imported, torch_stream
from aiogpu.base.ordering import Extent
from aiogpu.base.values import show

_DLPACK_GPU = (2, 13)  # device and managed memory
_VERSIONED = b"dltensor_versioned"
_FLAGS_OFFSET = 24  # in a `DLManagedTensorVersioned`
_READ_ONLY_OR_COPIED = 3

_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def cuda_backend() -> Any:
    """Imports the CUDA backend on first use, since only a machine with a GPU can import it."""
    return importlib.import_module("aiogpu.backends.cuda")


def is_array(thing: object) -> bool:
    """Whether `thing` is an array of any library. Scalars are not, though they support DLPack from NumPy 2.6 on."""
    return hasattr(type(thing), "__dlpack__") and not isinstance(thing, np.generic)


def is_tensor(thing: object) -> bool:
    torch = imported("torch")
    return torch is not None and isinstance(thing, torch.Tensor)


def is_jax_array(thing: object) -> bool:
    jax = imported("jax")
    return jax is not None and isinstance(thing, jax.Array)


def adopt(thing: Any) -> NDArray[Any] | GpuArray | None:
    """Returns any library's array as a NumPy view or a `GpuArray`, or None if `thing` is not an array."""
    cupy = imported("cupy")
    if cupy is not None and isinstance(thing, cupy.ndarray):
        return _from_cupy(thing)
    try:
        if is_tensor(thing):
            return _from_torch(thing)
        if is_array(thing):
            return _from_dlpack(thing)
        if (interface := getattr(thing, "__cuda_array_interface__", None)) is not None:
            return _from_interface(interface, thing)
    except (AttributeError, BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{show(type(thing))} cannot be used as an array: {error}") from error
    return None


def adopt_on_gpu(thing: Any) -> GpuArray | None:
    """As `adopt`, but only for a CuPy array or a usable CUDA tensor, whose stream is its library's current one."""
    if (cupy := imported("cupy")) is not None and isinstance(thing, cupy.ndarray):
        return _from_cupy(thing)
    with contextlib.suppress(ArgumentError):
        if is_tensor(thing) and thing.is_cuda:
            return adopt(thing)  # type: ignore[return-value]
    return None


def extent_of(array: NDArray[Any] | GpuArray) -> Extent:
    address, strides = _place(array)
    if strides is None:
        return Extent(address, address + array.nbytes)
    return Extent.of(address, array.shape, strides, array.dtype.itemsize)


def layout_key(array: NDArray[Any] | GpuArray) -> object:
    """A key that is equal for arrays that cover the same bytes in the same order."""
    strides = _place(array)[1]
    return extent_of(array), strides and (array.shape, strides)


def _place(array: NDArray[Any] | GpuArray) -> tuple[int, tuple[int, ...] | None]:
    if isinstance(array, GpuArray):
        return array.address, array.strides
    return array.ctypes.data, None if array.flags.c_contiguous else array.strides


def to_host(array: Any) -> NDArray[Any]:
    """Returns the result of an ended job as a NumPy array.

    The copy blocks, but unlike one on the default stream, it waits for no other job.
    """
    cupy = imported("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        ordinal = array.data.device_id
    elif is_tensor(array) and array.is_cuda:
        ordinal = array.device.index
    else:
        return to_host_in_current_stream(array)
    with cuda_backend().private_stream(ordinal):
        return to_host_in_current_stream(array)


def to_host_in_current_stream(array: Any) -> NDArray[Any]:
    """Returns an array as a NumPy array, blocking until the current stream has produced it."""
    refuse_mask(array, "returned here")
    if is_tensor(array):
        array = _from_torch(array.detach().cpu())
    return np.asarray(array.get() if hasattr(array, "get") else array)


def _from_cupy(array: Any) -> GpuArray:
    ordinal, strides = array.data.device_id, None if array.flags.c_contiguous else array.strides
    stream = sys.modules["cupy"].cuda.get_current_stream(ordinal)
    return GpuArray(array, array.data.ptr, array.shape, array.dtype, strides, ordinal, {stream.ptr: stream})


def _from_torch(tensor: Any) -> NDArray[Any] | GpuArray:
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("its memory holds other values than it shows; call resolve_conj() and resolve_neg() first")
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    if not tensor.is_cuda:
        return from_cpu_tensor(tensor.detach(), dtype)
    strides = None if tensor.is_contiguous() else tuple(step * dtype.itemsize for step in tensor.stride())
    ordinal = tensor.device.index
    return GpuArray(
        tensor, tensor.data_ptr(), tuple(tensor.shape), dtype, strides, ordinal, {torch_stream(ordinal): None}
    )


def _from_dlpack(thing: Any) -> NDArray[Any] | GpuArray:
    export = _Export(thing)
    export.is_writable = not is_jax_array(thing)  # JAX sets no read-only flag, but caches an array's values.
    kind, ordinal = thing.__dlpack_device__()
    if kind not in _DLPACK_GPU:
        array = np.from_dlpack(export)
        if not export.is_writable:
            array.flags.writeable = False
        return array
    import cupy

    with cuda_backend().context_of(ordinal):
        imported_array = cupy.from_dlpack(export)  # The exporter orders CuPy's current stream after its own work.
    return _from_cupy(imported_array)._replace(is_writable=export.is_writable)


def _from_interface(interface: dict[str, Any], owner: object) -> GpuArray:
    import cupy

    (address, is_read_only), stream = interface["data"], interface.get("stream")
    # CuPy would copy an array that is not on its current device, and block on a stream if it were told of one.
    ordinal = cupy.cuda.runtime.pointerGetAttributes(address).device if address else cupy.cuda.runtime.getDevice()
    with cuda_backend().context_of(ordinal):
        array = _from_cupy(cupy.asarray(_Interface({**interface, "stream": None}, owner)))
    return array._replace(streams=array.streams if stream is None else {stream: owner}, is_writable=not is_read_only)


class _Export:
    """A proxy for a DLPack exporter, which notes whether a write is allowed and would reach the exporter's array.

    The capsule's flags say so, but consumers do not pass them on.
    """

    is_writable = True

    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter
        self.__dlpack_device__ = exporter.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._exporter.__dlpack__(**options)
        if _capsule_is(capsule, _VERSIONED):
            flags = ctypes.c_uint64.from_address(_capsule_address(capsule, _VERSIONED) + _FLAGS_OFFSET)
            self.is_writable &= not flags.value & _READ_ONLY_OR_COPIED
        return capsule


class _Interface:
    """An object that exposes a given `__cuda_array_interface__` and keeps the memory's owner alive."""

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__cuda_array_interface__ = interface
        self._owner = owner
