"""A WebSocket client that sends and reads only what a test tells it to."""

import contextlib

import msgspec
from service_kit import sent
from websockets.frames import Frame, Opcode

from aiogpu.protocol import SUBPROTOCOL

UPGRADE = (
    "Upgrade: websocket\r\nConnection: Upgrade\r\nHost: x\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
    f"Sec-WebSocket-Protocol: {SUBPROTOCOL}\r\nSec-WebSocket-Version: 13\r\n"
)


def frame(opcode, payload, *, is_final=True):
    """Masked with a key of zero. Unlike a library's, it may break the protocol's rules."""
    size = len(payload)
    length = [size] if size < 126 else [126, *size.to_bytes(2)] if size < 65536 else [127, *size.to_bytes(8)]
    return bytes([0x80 * is_final | opcode, 0x80 | length[0], *length[1:]]) + bytes(4) + payload


def message(*fields):
    return Frame(Opcode.BINARY, msgspec.msgpack.encode([fields])).serialize(mask=True)


class RawWebSocket(contextlib.AbstractContextManager):
    def __init__(self, server):
        self.socket = sent(server, "GET /v1/ws", more=UPGRADE)
        self.file, self.send = self.socket.makefile("rb"), self.socket.sendall
        assert b" 101 " in b"".join(iter(self.file.readline, b"\r\n"))
        assert self.reply()[0] == "hello"

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def read(self):
        """The opcode and payload of the next frame, apart from pings."""
        first, size = self.file.read(2)
        size = size if size < 126 else int.from_bytes(self.file.read(2 if size == 126 else 8))
        opcode, payload = first & 15, self.file.read(size)
        return self.read() if opcode == Opcode.PING else (opcode, payload)

    def reply(self):
        return msgspec.msgpack.decode(self.read()[1])[0]

    def close_code(self):
        opcode, payload = self.read()
        assert (opcode, self.file.read()) == (Opcode.CLOSE, b"")
        return int.from_bytes(payload[:2])
