"""The operator's functions, for `aiogpu serve --app`."""

import itertools
import os
import time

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
def nap(seconds, *_):
    time.sleep(seconds)
    return os.getpid()


@aiogpu.function
def environment():
    return list(os.environ)


@aiogpu.function
def crash():
    os._exit(1)


@aiogpu.function
def gate(path, *_):
    """It says that it has started by making a file, and ends when that is gone."""
    open(path, "w").close()
    end = time.monotonic() + 30
    while os.path.exists(path) and time.monotonic() < end:
        time.sleep(0.005)
