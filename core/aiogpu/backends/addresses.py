"""Finds the values in a stretch of memory that may be pointers."""

from pathlib import Path

import numpy as np

_LOWEST = 1 << 32  # A kernel is given no memory below this, and most counters never get there.


def mapped_words(contents: bytes) -> list[int]:
    """The aligned 64-bit words of `contents` that point into this process's address space.

    A GPU's memory is reserved in that space too.
    """
    words = np.frombuffer(contents, np.uint64, len(contents) // 8)
    spans = (line.partition(b" ")[0] for line in Path("/proc/self/maps").read_bytes().splitlines())
    bounds = np.array(sorted(int(bound, 16) for span in spans for bound in span.split(b"-")), np.uint64)
    words = words[words >= _LOWEST]
    return [int(word) for word in np.unique(words[np.searchsorted(bounds, words, side="right") % 2 == 1])]
