"""The same work behind other servers: `python -m benchmarks.remote_rivals mosec|fastapi|model WORKERS PORT`."""

import functools
import logging
import sys
from typing import Any

import mosec
import numpy as np

from benchmarks import model
from benchmarks.kernels import in_cupy

_kernel = functools.cache(in_cupy)


def twice(body: bytes) -> bytes:
    import cupy

    source = cupy.asarray(np.frombuffer(body, np.float32))
    target = cupy.empty_like(source)
    _kernel("twice")((-(-source.size // 256),), (256,), (source, target, np.int32(source.size)))
    return target.get().tobytes()


class Twice(mosec.Worker):
    def deserialize(self, data: bytes) -> bytes:
        return data

    def serialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: Any) -> Any:
        return twice(data)


class Classify(Twice):
    """The batched model. It takes and gives raw bytes, which is the fastest that mosec can be given."""

    def __init__(self) -> None:
        super().__init__()
        self._model = model.load()

    def forward(self, data: Any) -> Any:
        import torch

        rows = torch.from_numpy(np.frombuffer(bytearray().join(data), np.float32).reshape(len(data), -1))
        with torch.inference_mode():
            return [row.tobytes() for row in self._model(rows.to(model.device())).cpu().numpy()]


def serve_model(port: int, workers: int) -> None:
    serve_mosec(port, workers, Classify, max_batch_size=model.MAX_BATCH, max_wait_time=round(model.MAX_WAIT * 1000))


def serve_mosec(port: int, workers: int, worker: type[mosec.Worker] = Twice, **batching: int) -> None:
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", str(port), "--log-level", "error", "--timeout", "60000"]
    server = mosec.Server()
    logging.disable(logging.INFO)
    server.append_worker(worker, num=workers, **batching)
    server.run()


def serve_fastapi(port: int, _: int) -> None:
    import uvicorn
    from fastapi import Body, FastAPI, Response

    app = FastAPI()

    @app.post("/inference")
    def inference(body: bytes = Body(media_type="application/octet-stream")) -> Response:
        return Response(twice(body))

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="error")


if __name__ == "__main__":
    servers = {"mosec": serve_mosec, "fastapi": serve_fastapi, "model": serve_model}
    servers[sys.argv[1]](int(sys.argv[3]), int(sys.argv[2]))
