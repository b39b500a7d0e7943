"""Small requests to hot routes skip the ASGI cycle, and must behave as all others do."""

import json
import socket
import time

import pytest
from service_kit import doubling, spin, spinning

from serving import DEADLINE, TOKEN
from support import twice


class Peer:
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.port), DEADLINE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")

    def send(self, *pieces):
        for piece in pieces:
            self.socket.sendall(piece)
            time.sleep(0.01)

    def reply(self):
        status = int(self.file.readline().split()[1])
        headers = dict(line.lower().split(b": ") for line in iter(self.file.readline, b"\r\n"))
        return status, json.loads(self.file.read(int(headers[b"content-length"])))

    def output(self):
        return self.reply()[1]["outputs"][0][0]

    def close(self):
        self.file.close()
        self.socket.close()


@pytest.fixture
def peer(server):
    yield (peer := Peer(server))
    peer.close()


@pytest.fixture
def double(server):
    kernel = server.kernel(twice)
    return lambda value, **options: request(doubling(kernel, [value]), **options)


def request(job, token=TOKEN, more=""):
    body = json.dumps(job)
    headers = f"Authorization: Bearer {token}\r\n{more}Content-Length: {len(body)}\r\n"
    return f"POST /v1/jobs HTTP/1.1\r\n{headers}\r\n{body}".encode()


def test_a_head_that_comes_again_has_its_own_body_and_token(peer, double):
    for value in (1, 2, 3, 10, 4):
        peer.send(double(value))
        assert peer.output() == 2 * value
    for _ in range(2):
        peer.send(double(5, token="x" * len(TOKEN)))
        assert peer.reply()[0] == 401


def test_a_request_may_be_cut_anywhere(peer, double):
    whole = double(3)
    for cut in (0, 0, 5, 0, whole.index(b"{"), len(whole) - 1, 0):
        peer.send(whole[:cut], whole[cut:])
        assert peer.output() == 6


def test_a_body_that_looks_like_the_last_request_is_a_body(peer, double):
    peer.send(whole := double(1))
    assert peer.output() == 2
    peer.send(request("x" * (len(whole) - 2))[: -len(whole)], whole)
    assert peer.reply()[0] == 400


def test_pipelined_requests_are_answered_in_order(server, peer, double):
    slow = request(spinning(server.kernel(spin), 0.1))
    peer.send(slow, slow, double(1) + request({}) + double(2), b"GET /healthz HTTP/1.1\r\n\r\n" + double(3))
    assert [peer.reply()[0] for _ in range(7)] == [200, 200, 200, 422, 200, 200, 200]
    peer.send(double(4, more="Connection: close\r\n"))
    assert (peer.output(), peer.file.read()) == (8, b"")
