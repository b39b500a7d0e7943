"""From the names of devices to their backends. This blocks, the first time for as long as CUDA takes to start."""

import ctypes
import importlib.util
import logging
import os
import re
from collections.abc import Iterable
from types import ModuleType

from aiogpu.backends.cpu import CpuBackend
from aiogpu.backends.interface import Backend
from aiogpu.errors import ArgumentError, Error
from aiogpu.kernels.values import show

OLDEST_DRIVER = 12040  # the first with `cuFuncLoad`, `cuFuncGetParamInfo` and WHILE nodes
_NAME = re.compile(r"cpu|cuda(?::[0-9]{1,4})?")

_log = logging.getLogger("aiogpu")


def device_count() -> int:
    """The number of GPUs that this process can use."""
    cuda = _cuda()
    return 0 if cuda is None else int(cuda.count_gpus())


def device_names(devices: str | Iterable[str] | None) -> list[str] | None:
    """Checks what the caller or the environment asks for. None stands for every GPU."""
    origin = "devices"
    if devices is None:
        origin, devices = "AIOGPU_DEVICES", os.environ.get("AIOGPU_DEVICES", "").strip()
        if not devices:
            return None
    given = devices.split(",") if isinstance(devices, str) else devices if isinstance(devices, Iterable) else [devices]
    names = [str(name).strip().lower() for name in given]
    if not names or not all(map(_NAME.fullmatch, names)):
        raise ArgumentError(f'{origin} must name one or more devices, such as "cuda:0" or "cpu", got {show(devices)}')
    return names


def find_backends(names: list[str] | None) -> list[Backend]:
    if names is None:
        names = [f"cuda:{ordinal}" for ordinal in range(device_count())]
        if not names:
            _log.warning("no NVIDIA GPU was found, so aiogpu runs jobs on the CPU device")
    return [_backend(name) for name in names or ["cpu"]]


def _backend(name: str) -> Backend:
    if name == "cpu":
        return CpuBackend()
    if (cuda := _cuda()) is None:
        raise ArgumentError(f'there is no {name}: this machine has no NVIDIA driver (the CPU device is "cpu")')
    backend: Backend = cuda.CudaBackend(int(name.partition(":")[2] or 0))
    return backend


def driver_version() -> int | None:
    """The latest CUDA that the driver supports, as 12040 for 12.4."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)):  # Only a stub, as toolkits have for linking, refuses this.
        return None
    return version.value


def _cuda() -> ModuleType | None:
    if (version := driver_version()) is None:
        return None
    if version < OLDEST_DRIVER:
        raise Error("this machine's NVIDIA driver is too old: install driver 550 or later, or set AIOGPU_DEVICES=cpu")
    major = min(version // 1000, 13)
    fix = f"install aiogpu[cu{major}] (in its checkout, `pip install '.[cu{major}]'`), or set AIOGPU_DEVICES=cpu"
    try:
        cuda = importlib.import_module("aiogpu.backends.cuda")
        built_for = importlib.import_module("cuda.bindings.driver").CUDA_VERSION // 1000
    except Exception as error:
        raise Error(f"this machine has an NVIDIA driver, but cuda-python does not load ({error}): {fix}") from error
    if built_for > version // 1000:
        raise Error(f"cuda-python is for CUDA {built_for}, but the driver supports only CUDA {major}: {fix}")
    if importlib.util.find_spec("cupy") is None:
        raise Error(f"this machine has an NVIDIA driver, but CuPy is missing: {fix}")
    return cuda
