"""The backend for NVIDIA GPUs, through cuda-python and CuPy. Importing it makes no CUDA call."""

from aiogpu.backends.cuda.backend import CudaBackend
from aiogpu.backends.cuda.driver import context_of, count_gpus, current_ordinal, has_started, started_ordinals
from aiogpu.backends.cuda.external_streams import hold_external, mark_external
from aiogpu.backends.cuda.queue import private_stream
from aiogpu.backends.cuda.samples import Sample

__all__ = [
    "CudaBackend",
    "Sample",
    "context_of",
    "count_gpus",
    "current_ordinal",
    "has_started",
    "hold_external",
    "mark_external",
    "private_stream",
    "started_ordinals",
]
