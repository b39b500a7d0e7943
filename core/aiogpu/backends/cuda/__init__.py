"""NVIDIA GPUs, through cuda-python and CuPy. To import this makes no CUDA call."""

from aiogpu.backends.cuda.backend import CudaBackend
from aiogpu.backends.cuda.driver import count_gpus, current_ordinal
from aiogpu.backends.cuda.queue import hold_foreign, mark_foreign

__all__ = ["CudaBackend", "count_gpus", "current_ordinal", "hold_foreign", "mark_foreign"]
