"""A small PyTorch model, which both servers of the batching case load. It is also an `--app`."""

import functools
from typing import Any

import aiogpu

FEATURES, CLASSES = 256, 10
MAX_BATCH = 64


@functools.cache
def device() -> str:
    return "cuda" if aiogpu.device_count() else "cpu"


def load(where: str | None = None) -> Any:
    import torch
    from torch.nn import Linear, ReLU, Sequential

    torch.manual_seed(0)
    torch.set_num_threads(1)
    layers = Linear(FEATURES, 256), ReLU(), Linear(256, 256), ReLU(), Linear(256, CLASSES)
    return Sequential(*layers).requires_grad_(False).to(where or device())


@aiogpu.function(
    setup=load,
    max_batch=MAX_BATCH,
    inputs={"x": ((-1, FEATURES), "float32")},
    outputs={"scores": ((-1, CLASSES), "float32")},
)
def classify(model: Any, x: Any) -> Any:
    import torch

    with torch.inference_mode():
        return model(torch.from_dlpack(x))
