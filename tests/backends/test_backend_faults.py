"""A fault lasts as long as its process, so each has a process of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from backend_rig import chosen_backend

cpu_only = pytest.mark.skipif(chosen_backend().kind != "cpu", reason="undefined or harmless on a GPU")
SETUP = "from backend_rig import *; rig = Rig(CpuBackend())"


def python(*arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("*null = 1;", "illegal memory access at 0x0"),
        ("null[1ll << 58] = 1;", "illegal memory access"),
        (
            "__syncthreads(); if (threadIdx.x == 5) __trap(); __syncthreads();",
            "__trap(), in block (0, 0, 0), thread (5",
        ),
        ("assert(blockIdx.x + threadIdx.x < 64);", "assertion `blockIdx.x + threadIdx.x < 64` failed at kernel.cu:4"),
        ("if (blockIdx.x) *null = 1; cooperative_groups::this_grid().sync();", "illegal memory access"),
        pytest.param("if (threadIdx.x) __syncthreads(); else __syncwarp();", "deadlock", marks=cpu_only),
        pytest.param("if (blockIdx.x) cooperative_groups::this_grid().sync();", "deadlock", marks=cpu_only),
        pytest.param(
            "volatile char* deep = (char*)__builtin_alloca(1 << 30); *deep = 1;",
            "illegal memory access",
            marks=cpu_only,
        ),
    ],
)
def test_a_fault_is_an_error_that_lasts(body, cause):
    source = f"#include <cassert>\n#include <cooperative_groups.h>\n__global__ void k(int* null) {{\n{body} }}"
    child = python(Path(__file__).with_name("faulting_process.py"), source)
    assert child.returncode == 0, child.stderr
    assert "must restart" in child.stdout
    assert chosen_backend().kind != "cpu" or cause in child.stdout


@cpu_only
def test_a_loop_that_does_nothing_is_not_assumed_to_end():
    source = "#include <unistd.h>\n__global__ void k(int* n) { alarm(1); for (int i = !!n; i < 10;); }"
    assert python(Path(__file__).with_name("faulting_process.py"), source).returncode == -signal.SIGALRM


@cpu_only
def test_memory_may_be_freed_once_a_fault_is_reported():
    script = f"""{SETUP}; import time
fault, memory = rig.load("__global__ void k(int* null) {{ *null = 1; }}"), rig.backend.allocate(1 << 28)
rig.create_queue().zero(memory, 1 << 28)
time.sleep(0.01)
try:
    rig.queue.launch(fault, geometry(), pointers(0))
    for _ in range(10000): rig.backend.check(), time.sleep(0.001)
finally:
    rig.backend.free(memory)
    time.sleep(0.05)
"""
    child = python("-c", script)
    assert child.returncode == 1
    assert "DeviceFaultError" in child.stderr


@cpu_only
def test_exit_does_not_wait_for_a_kernel():
    source = """
        __global__ void spin(volatile int* started) {
            for (const long long start = clock64(); clock64() - start < 10000000000;) *started = 1;
            printf("outlasted the interpreter");
        }"""
    script = f"""{SETUP}
started = rig.pinned([0])
rig.queue.launch(rig.load({source!r}), geometry(2, cooperative=True), pointers(address(started)))
while not started[0]: pass
"""
    child = python("-c", script)
    assert (child.returncode, child.stdout, child.stderr) == (0, "", "")


@cpu_only
def test_a_crash_outside_a_kernel_still_reaches_the_earlier_handler():
    script = f"{SETUP}; rig.load(LATCH); import ctypes, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    child = python("-X", "faulthandler", "-c", f"{script}; ctypes.string_at(0)")
    assert child.returncode == -signal.SIGSEGV
    assert "Fatal Python error" in child.stderr
