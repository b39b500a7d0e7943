"""The payloads that the front and an actor exchange.

They are numbered, since Ray may run and finish calls in any order.
"""

import itertools
from collections.abc import Sequence

import msgspec

from aiogpu.protocol.arrays import Attachment
from aiogpu.protocol.channel import encode

MOST_ROUND_TRIPS = 3  # under way at once, each on a thread of the actor
DIRECT = 1 << 20  # A larger payload goes through Ray's object store, which costs as much as three calls.
# For the front and the actors only. Ray's own limit is 100 KiB, which 25 small jobs fill.
RAY_SETTINGS = {"RAY_max_direct_call_object_size": str(DIRECT)}

END = b""
START = b"start "  # The number of a version of the app follows it, and whether the worker is a tenant's.
DISCARD = b"discard "  # A snapshot's name follows it.
# A worker's number, with a request for it, a frame from it, or one of those.
Envelope = tuple[int, bytes, Sequence[Attachment]]
Payload = bytes | tuple[bytes, list[Attachment]]  # Bare bytes are spared Ray's pickling.

_decode = msgspec.msgpack.Decoder(tuple[int, int, list[tuple[int, bytes, int]]]).decode
_decode_head = msgspec.msgpack.Decoder(tuple[int, int, msgspec.Raw]).decode


def numbers_of(payload: Payload) -> tuple[int, int]:
    """Returns the payload's sequence number, and the number up to which its sender has received payloads."""
    return _decode_head(payload if isinstance(payload, bytes) else payload[0])[:2]


class Sequencer:
    """One end's sequence numbers: it numbers outgoing payloads, and puts incoming ones in order."""

    def __init__(self) -> None:
        self.outbox: list[Envelope] = []
        self._sent = self._taken = 0
        self._early: dict[int, list[Envelope]] = {}

    def pack_next(self) -> Payload:
        envelopes, self.outbox, self._sent = self.outbox, [], self._sent + 1
        listed = [(worker, content, len(attached)) for worker, content, attached in envelopes]
        manifest = encode((self._sent, self._taken, listed))
        attachments = [each for envelope in envelopes for each in envelope[2]]
        return (manifest, attachments) if attachments else manifest

    def unpack_in_order(self, payload: Payload) -> list[Envelope]:
        """Takes a payload, and returns the envelopes that are now next in order: none if a payload is missing."""
        manifest, attachments = (payload, []) if isinstance(payload, bytes) else payload
        (number, _, listed), rest = _decode(manifest), iter(attachments)
        self._early[number] = [
            (worker, content, [*itertools.islice(rest, count)] if count else ()) for worker, content, count in listed
        ]
        envelopes: list[Envelope] = []
        while self._taken + 1 in self._early:
            self._taken += 1
            envelopes += self._early.pop(self._taken)
        return envelopes
