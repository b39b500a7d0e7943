"""The operator's functions, for `aiogpu serve --app`."""

import gc
import itertools
import os
import time
from pathlib import Path

import numpy as np

import aiogpu

_setups = itertools.count(1)


@aiogpu.function
def triple(array):
    array *= 3


@aiogpu.function(name="scale", setup=lambda: next(_setups))
def scaled(setups, array, factor):
    return {"scaled": array * factor, "setups": setups, "shape": array.shape}


@aiogpu.function
def fail(*_):
    raise ValueError("on purpose")


@aiogpu.function
def echo(*values):
    return values


@aiogpu.function
def type_names(*values):
    return [type(each).__name__ for each in values]


@aiogpu.function
def masked():
    return np.ma.masked_less([1, 2], 2)


@aiogpu.function
def nap(seconds, *_):
    time.sleep(seconds)
    return os.getpid()


@aiogpu.function
def load_module():
    """As a library does when it first needs a kernel."""
    import cupy

    cupy.RawModule(code=f"// {time.time_ns()}\n__global__ void k() {{}}", name_expressions=["k"]).get_function("k")


@aiogpu.function
def collect_cycles(is_wanted):
    gc.collect()
    gc.enable() if is_wanted else gc.disable()


@aiogpu.function
def parent():
    return os.getppid()


@aiogpu.function
def environment():
    return dict(os.environ)


@aiogpu.function
def crash():
    os._exit(1)


@aiogpu.function
def gate(path, *_):
    """It says that it has started by writing its pid to a file, and ends when that is gone."""
    Path(path).write_text(str(os.getpid()))
    end = time.monotonic() + 30
    while os.path.exists(path) and time.monotonic() < end:
        time.sleep(0.005)


@aiogpu.function(
    max_batch=16,
    inputs={"a": ((-1, -1), "float32"), "b": ((-1, 1), "int32")},
    outputs={"sum": ((-1, -1), "float32"), "rows": ((-1,), "int64")},
)
def add(a, b):
    """Each caller also learns how many rows went together."""
    if (b < 0).any():
        raise ValueError("b is negative")
    return a + b.astype("float32"), np.full(len(a), len(a))


@aiogpu.function(inputs={"x": (-1, "float16")}, outputs={"pair": (2, "float16"), "size": ((), "int32")})
def head(x):
    return {"size": x.size, "pair": x[:2].copy()}


@aiogpu.function(max_batch=64, inputs={"x": ((-1, 3), "float32")}, outputs={"total": (-1, "float32")})
def total(x):
    return x.sum(axis=1)


@aiogpu.function
def times_two(x):
    return x * 2


@aiogpu.function(max_batch=16)
def batched(x):
    return x * 2


@aiogpu.function(capture=True)
def captured(x):
    return x * 2


@aiogpu.function(preprocess=np.negative, postprocess=np.negative)
def processed(x):
    return x * 2


@aiogpu.function(arrays="cupy")
def nested(given):
    return {"y": [given["x"][0] * 2]}


@aiogpu.function
def keywords(*args, **kwargs):
    return args, kwargs


@aiogpu.function
def add_into(x, *, to):
    """`to` is an array, or a list of them."""
    for each in to if isinstance(to, list) else [to]:
        each += x


@aiogpu.function
def fill(options, array):
    array.fill(options["values"][0])


@aiogpu.function
def mix_arrays(x, y, keep, c, n):
    y[:n] = keep * y[:n] + x[:n] + c


@aiogpu.function(setup=list)
def remember(seen, *values):
    seen += values
    return [*seen]


def _tokenize(text, *, end=""):
    text = " ".join(text) if isinstance(text, list) else text
    return np.frombuffer(text if isinstance(text, bytes) else (text + end).encode("ascii"), "uint8")[None]


@aiogpu.function(
    max_batch=4, pad=0, capture=True, preprocess=_tokenize, postprocess=lambda counts: {"spaces": int(counts[0])}
)
def count_spaces(tokens):
    return (tokens == ord(" ")).sum(axis=1)


def _sleep(step, seconds):
    """`seconds` has the time for each step, and is passed on."""
    time.sleep(float(seconds[0, step]))
    return seconds


@aiogpu.function(max_batch=2, preprocess=lambda it: _sleep(0, np.array([it])), postprocess=lambda it: _sleep(2, it))
def slow_steps(seconds):
    return _sleep(1, seconds)


@aiogpu.function(max_batch=4, pad=0, inputs={"x": ((-1, 3), "int32")}, outputs={"y": ((-1, 3), "int32")})
def padded(x):
    return x + 1
