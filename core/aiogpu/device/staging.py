"""A stream's mapped memory for small arrays and for the rows of a batch."""

from typing import Final

from aiogpu.base.arguments import ALIGNMENT

JOB_STAGING: Final = 2 << 20  # the most that one job may take
STAGING_SIZE: Final = 6 << 20
_ROOMY = STAGING_SIZE - 2 * JOB_STAGING
ZEROS: Final = memoryview(bytes(JOB_STAGING))


class StagingBuffer:
    """A bump allocator over a stream's mapped host memory, which is reset when the stream is idle.

    `mirror` is device memory of the same size.
    """

    __slots__ = ("address", "has_room", "mirror", "used", "view")

    def __init__(self, view: memoryview, address: int, mirror: int) -> None:
        self.view = view
        self.address = address
        self.mirror = mirror
        self.reset()

    def reset(self) -> None:
        self.used = 0
        self.has_room = True  # for one more job, and the rows of its batch

    def reserve(self, nbytes: int) -> int:
        """Returns the offset of `nbytes` that the caller is to fill, here or in the mirror."""
        start = self.used
        self.used = start + nbytes + -nbytes % ALIGNMENT
        self.has_room = self.used < _ROOMY
        return start

    def put(self, contents: bytes | memoryview) -> int:
        """Copies `contents` into the buffer, and returns their offset."""
        start = self.reserve(len(contents))
        self.view[start : start + len(contents)] = contents
        return start
