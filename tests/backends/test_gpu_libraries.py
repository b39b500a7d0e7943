"""CUB and cuRAND's device API compile on any machine with NVRTC, and run on a GPU."""

import numpy as np
import pytest

from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.program import build

CUB = """
    #include <cub/block/block_reduce.cuh>
    __global__ void k(int* x) {
        using Reduce = cub::BlockReduce<int, 128>;
        __shared__ Reduce::TempStorage storage;
        const int total = Reduce(storage).Sum(int(threadIdx.x));
        if (threadIdx.x == 0) *x = total;
    }"""
CURAND = """
    #include <curand_kernel.h>
    __global__ void k(float* x) {
        const int i = blockIdx.x * blockDim.x + threadIdx.x;
        curandStatePhilox4_32_10_t state;
        curand_init(7, i, 0, &state);
        x[i] = curand_normal(&state);
    }"""


@pytest.mark.parametrize(("source", "synchronizes"), [(CUB, True), (CURAND, False)], ids=["cub", "curand"])
def test_it_compiles(gpu_toolchain, source, synchronizes):
    assert build(Kernel(source), gpu_toolchain, batched=False).traits.synchronizes == synchronizes


@pytest.mark.gpu_only
def test_cub(rig):
    x = np.zeros(1, np.int32)
    rig.run(CUB, x, block=128)
    assert x[0] == sum(range(128))


@pytest.mark.gpu_only
def test_curand(rig):
    x = np.zeros(1 << 16, np.float32)
    rig.run(CURAND, x, grid=256, block=256)
    assert (x.mean(), x.std()) == pytest.approx((0, 1), abs=0.03)
