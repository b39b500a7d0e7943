"""A script that prints the compute capability of each GPU.

It runs in its own process, since CUDA does not work in a fork of a process that has started it.
"""

import ctypes
import sys

_NO_GPU = (34, 100)  # a stub of the driver; a driver with no device
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


def main() -> None:
    driver, count, major, minor = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status and status not in _NO_GPU:
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        sys.exit(name.value.decode() if name.value else f"error {status}")
    for ordinal in range(count.value):
        driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, ordinal)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, ordinal)
        print(10 * major.value + minor.value)


if __name__ == "__main__":
    main()
