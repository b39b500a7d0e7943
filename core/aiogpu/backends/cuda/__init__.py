"""NVIDIA GPUs, through cuda-python and CuPy. To import this makes no CUDA call."""

from aiogpu.backends.cuda.backend import CudaBackend
from aiogpu.backends.cuda.driver import context_of, count_gpus, current_ordinal, has_started, started_ordinals
from aiogpu.backends.cuda.foreign import hold_foreign, mark_foreign
from aiogpu.backends.cuda.queue import private_stream
from aiogpu.backends.cuda.samples import Sample

__all__ = [
    "CudaBackend",
    "Sample",
    "context_of",
    "count_gpus",
    "current_ordinal",
    "has_started",
    "hold_foreign",
    "mark_foreign",
    "private_stream",
    "started_ordinals",
]
