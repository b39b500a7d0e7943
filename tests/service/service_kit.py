"""Kernels that misbehave, and the bodies that the service's tests share."""

from aiogpu import Kernel
from benchmarks.soak.kernels import NOW

TICKS = 10**9  # of `spin` in a second

null = Kernel("__global__ void null(float* x, float* nowhere) { if (x) *x = 9; *nowhere = 1; }")
asserting = Kernel("__global__ void asserting(float* x, float* nowhere) { assert(nowhere); }")
spin = Kernel(f"""{NOW}
__global__ void spin(long long ticks, float* x) {{
    for (const long long start = now(); now() - start < ticks;) __nanosleep(100000);
    if (x) *x += 1;
}}
""")


def doubling(kernel, values=(1, 2, 3)):
    return {"kernel": kernel, "args": [list(values), {"out": len(values)}, len(values)], "threads": len(values)}


def spinning(kernel, seconds, target=None, **options):
    return {"kernel": kernel, "args": [int(seconds * TICKS), target], "threads": 1, **options}


def doubling_graph(kernel, **options):
    port = {"shape": 3, "dtype": "float32"}
    step = {"kernel": kernel, "args": [{"port": "x"}, {"port": "y"}, 3], "threads": 3}
    return {"inputs": {"x": port}, "outputs": {"y": port}, "steps": [step], **options}


def refused(reply, status, kind, words=""):
    assert (reply.status, reply.body["type"]) == (status, kind), reply.body
    assert words in reply.body["error"]
