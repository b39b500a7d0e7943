"""The workloads behind FastAPI + CuPy: `python -m benchmarks.workload_rivals aes-ctr|nearest PORT`.

Bodies are raw bytes, with no validation and no token, and whatever requests have in common stays on the GPU.
"""

import sys
from collections.abc import Callable

import cupy
import numpy as np
import uvicorn
from fastapi import Body, FastAPI, Request, Response

from benchmarks.workload_kernels import KEY, example, in_cupy

Work = Callable[[bytes], bytes]


def aes_ctr() -> Work:
    """A body is a nonce of 8 bytes, and then the record."""
    tables, kernel = cupy.asarray(example("aes_ctr").make_tables(KEY)), in_cupy("aes_ctr")

    def work(body: bytes) -> bytes:
        nonce, record = int.from_bytes(body[:8]), cupy.asarray(np.frombuffer(body[8:], np.uint8))
        result = cupy.empty_like(record)
        arguments = tables, np.uint64(nonce), np.uint64(0), record, result, np.int64(record.size)
        kernel((-(-record.size // (16 * 256)),), (256,), arguments)
        return result.get().tobytes()

    return work


def nearest() -> Work:
    from benchmarks.workload_app import load, search

    vectors = load()
    return lambda body: search(vectors, cupy.asarray(np.frombuffer(body, np.uint8).reshape(1, -1))).get().tobytes()


def serve(work: Work, port: int) -> None:
    work(bytes(128))  # It compiles, and a failure ends the server.
    app = FastAPI()

    @app.post("/threads")
    def on_a_thread(body: bytes = Body(media_type="application/octet-stream")) -> Response:
        return Response(work(body))

    @app.post("/loop")
    async def on_the_loop(request: Request) -> Response:
        """It blocks the loop, which for short work costs less than a thread does."""
        return Response(work(await request.body()))

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="error", timeout_keep_alive=60)


if __name__ == "__main__":
    serve({"aes-ctr": aes_ctr, "nearest": nearest}[sys.argv[1]](), int(sys.argv[2]))
