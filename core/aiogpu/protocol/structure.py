"""Limits on the cost of decoding a body, checked without decoding it: a one-byte list takes a hundred in memory."""

import re

from aiogpu.protocol.errors import TooLargeError

# A body may have one list for so many bytes of its limit. Lists then cost about as much as a body full of numbers.
BYTES_PER_LIST = 16

# The msgpack scalars whose first byte gives their size. `_skip` matches a run of them.
_SIZES = {
    rb"\x00-\x7f\xc0-\xc3\xe0-\xff": 0,
    rb"\xcb\xcf\xd3": 8,
    rb"\xca\xce\xd2": 4,
    rb"\xcc\xd0": 1,
    rb"\xcd\xd1": 2,
}
_SIZES |= {rb"\x%x" % (0xA0 + size): size for size in range(32)}
_skip = re.compile(b"(?:%b)*+" % b"|".join(b"[%b].{%d}" % each for each in _SIZES.items()), re.DOTALL).match
_BINARY = {0xC4: 1, 0xC5: 2, 0xC6: 4}  # by first byte, how wide the length is
_STRINGS = {0xD9: 1, 0xDA: 2, 0xDB: 4}
_WIDTHS = _BINARY | _STRINGS | {0xDC: 2, 0xDD: 4, 0xDE: 2, 0xDF: 4}


def check_json(body: bytes, limit: int) -> None:
    if len(body) > (most := limit // BYTES_PER_LIST) and body.count(b"[") + body.count(b"{") > most:
        raise _too_many(most)


def check_msgpack(body: bytes | memoryview, limit: int) -> None:
    """Raises if a body has too many lists, or exceeds `limit` apart from raw bytes.

    A malformed body is left for the decoder to refuse.
    """
    position, raw, count, most = 0, 0, 0, limit // BYTES_PER_LIST
    if len(body) <= most:
        return
    while (position := _skip(body, position, raw + limit + 1).end()) < len(body):  # type: ignore[union-attr]
        if position - raw > limit:
            break
        if (count := count + 1) > most:
            raise _too_many(most)
        head, start = body[position], position + 1
        position = start + _WIDTHS.get(head, 0)
        if head in _BINARY or head in _STRINGS:
            length = int.from_bytes(body[start:position])
            position, raw = position + length, raw + length * (head in _BINARY)
    if len(body) - raw > limit:
        raise TooLargeError(f"apart from the raw bytes of arrays, a body is limited to {limit:,} bytes")


def _too_many(most: int) -> TooLargeError:
    return TooLargeError(f"a body is limited to {most:,} lists and objects; send an array flat, or as raw bytes")
