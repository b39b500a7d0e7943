"""Odd bodies that name things which exist, and so get further than those of Schemathesis."""

import random

import msgspec

from aiogpu import Kernel
from serving import Server

idle = Kernel("struct S { int a; char b; }; __global__ void idle(const float* x, void* y, S s, long long n) {}")

KNOWN = {"ArgumentError", "TooLargeError", "OutOfMemoryError", "OverloadedError"}
NUMBERS = [0, 1, 3, -1, 2**31, 2**53, 2**64 - 1, 0.5, 1e300, True, "NaN", "-Infinity"]
DTYPES = ["float32", "u8", "bool", "V8", "U1", "M8[s]", "O", "S0", "g", "T", "bfloat16", [["a", "i4", [2]]], [], ""]
SHAPES = [0, 1, 2, [], [1, 2], [0, 2**53], [2**53, 2**53, 0], [1] * 32]


def test_none_gives_a_500_or_costs_the_worker():
    pick = (generator := random.Random(1)).choice

    def numbers(depth=2):
        return [numbers(depth - 1) for _ in range(pick([0, 1, 2]))] if depth and pick([0, 1, 1]) else pick(NUMBERS)

    def array():
        fields = {"dtype": pick(DTYPES), "shape": pick(SHAPES), "out": pick(SHAPES), "values": numbers()}
        fields |= {"bytes": bytes(pick([0, 4, 8])), "data": data, "port": "x", "same": pick([0, 1]), "access": "rw"}
        return dict(generator.sample(sorted(fields.items()), pick([1, 2, 2, 3])))

    def job():
        arguments = [[1], None, {"bytes": bytes(8), "dtype": [["a", "i8", []]], "shape": []}, 1]
        arguments[pick(range(4))] = pick([array, array, numbers])()
        return {"kernel": kernel, "args": arguments, "threads": pick([0, 1, [1, 2], [1, 1, 2**53]])}

    def graph():
        port = {"shape": pick(SHAPES), "dtype": pick(DTYPES), **pick([{}, {"init": numbers()}, {"init": array()}])}
        return {
            pick(["inputs", "outputs", "buffers"]): {"x": port},
            "steps": [job()][: pick([0, 1])],
            "engine": "while",
        }

    with Server() as server:
        kernel, data = server.kernel(idle), server.create("data", {"values": [1], "dtype": "float32"})
        resident = server.create("graphs", {"inputs": {"x": {"shape": 1, "dtype": "int8"}}, "steps": []})
        makers = {
            "POST /v1/jobs": job,
            "POST /v1/data": array,
            f"PUT /v1/data/{data}": array,
            "POST /v1/graphs": graph,
            f"POST /v1/graphs/{resident}/step": lambda: {"inputs": {"x": pick([array, numbers])()}},
        }
        headers = {"Content-Type": "application/msgpack", "Accept": "application/json"}
        for line, make in [*makers.items()] * 300:
            reply = server.call(*line.split(), msgspec.msgpack.encode(body := make()), headers)
            assert reply.status < 500, (line, body)
            assert reply.status < 400 or reply.body["type"] in KNOWN, (body, reply.body)
            if reply.status == 201:
                assert server.get(reply.headers["location"]).status in (200, 413), body
                assert server.delete(reply.headers["location"]).status == 204
        assert "replacing the worker" not in server.log
