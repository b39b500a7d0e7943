"""What RFC 6455 asks of each end."""

import pytest
from raw_websocket import UPGRADE, RawWebSocket, frame, message
from service_kit import sent, socket_to
from websockets.frames import Frame, Opcode

from aiogpu.protocol.websocket import BINARY, CLOSE, CONTINUATION, PING, PONG, TEXT, WebSocket

NO_MESSAGES = b"\x90"

ENDINGS = {
    "no mask": (Frame(Opcode.BINARY, NO_MESSAGES).serialize(mask=False), 1002),
    "a ping with no mask": (Frame(Opcode.PING, b"").serialize(mask=False), 1002),
    "a reserved bit": (frame(0x40 | BINARY, NO_MESSAGES), 1002),
    "a reserved opcode": (frame(3, b""), 1002),
    "a reserved control opcode": (frame(11, b""), 1002),
    "a long ping": (frame(PING, bytes(126)), 1002),
    "a ping in fragments": (frame(PING, b"", is_final=False), 1002),
    "a continuation of nothing": (frame(CONTINUATION, NO_MESSAGES), 1002),
    "a message inside another": (frame(BINARY, b"", is_final=False) + frame(BINARY, NO_MESSAGES), 1002),
    "a length in 2 bytes that needs none": (b"\x82\xfe\0\1" + bytes(4) + NO_MESSAGES, 1002),
    "a length in 8 bytes that needs 2": (b"\x82\xff" + (200).to_bytes(8) + bytes(204), 1002),
    "a length with its top bit": (b"\x82\xff" + (2**63).to_bytes(8) + bytes(4), 1002),
    "an attachment over its size": (frame(TEXT, b"1") + frame(BINARY, b"12"), 1002),
    "text that is not UTF-8": (frame(TEXT, b"\xed\xa0\x80"), 1007),
    "too many bytes": (frame(BINARY, bytes(17 << 20)), 1009),
    "too many bytes in fragments": (frame(BINARY, bytes(9 << 20), is_final=False) + frame(0, bytes(9 << 20)), 1009),
    "too many lists": (frame(BINARY, b"\x91" * (2 << 20)), 1009),
    "a close with no code": (frame(CLOSE, b""), 1000),
    "a close with a code": (frame(CLOSE, (4000).to_bytes(2) + "é".encode()), 4000),
    "a close with half a code": (frame(CLOSE, b"\3"), 1002),
    "a close with a reserved code": (frame(CLOSE, (1005).to_bytes(2)), 1002),
    "a close whose reason is not UTF-8": (frame(CLOSE, (1000).to_bytes(2) + b"\xff"), 1007),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_a_connection_is_closed_with_the_right_code(server, name):
    stream, code = ENDINGS[name]
    with RawWebSocket(server) as websocket:
        websocket.send(stream + message("barrier", 1))
        assert websocket.close_code() == code


def test_a_ping_is_answered_amid_a_message_and_a_stray_pong_is_ignored(server):
    with RawWebSocket(server) as websocket:
        websocket.send(frame(BINARY, b"\x91\x92", is_final=False) + frame(PONG, b"!") + frame(PING, b"?"))
        assert websocket.read() == (PONG, b"?")
        websocket.send(frame(CONTINUATION, b"\xa7barrier\1"))
        assert websocket.reply()[:2] == ["done", 1]


def test_a_client_refuses_a_masked_frame():
    client, codes = WebSocket(is_client=True, limit=1), []
    client.fail = lambda code, _: codes.append(code)
    client.feed(frame(BINARY, NO_MESSAGES))
    assert codes == [1002]


def test_the_path_may_have_a_query(server):
    with socket_to(server, "?trace=1") as websocket:
        assert websocket.response.status_code == 101


def test_another_version_is_told_which_one_to_use(server):
    with sent(server, "GET /v1/ws", more=UPGRADE.replace("13", "8")) as sock, sock.makefile("rb") as file:
        reply = file.read()
    assert reply.startswith(b"HTTP/1.1 426")
    assert b"Sec-WebSocket-Version: 13\r\n" in reply
