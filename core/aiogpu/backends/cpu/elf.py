"""What the sections of a 64-bit little-endian ELF file say about its code."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_SECTION_TABLE = struct.Struct("<40xQ10xHHH")
_SECTION = struct.Struct("<I4xQ8xQQ")
_THREAD_LOCAL = 0x400


class Section(NamedTuple):
    name: str
    flags: int
    start: int
    size: int


def sections(file: bytes) -> Iterator[Section]:
    table, stride, count, names_index = _SECTION_TABLE.unpack_from(file)
    rows = [_SECTION.unpack_from(file, table + index * stride) for index in range(count)]
    names = rows[names_index][2]
    for name, *rest in rows:
        yield Section(file[names + name : file.index(0, names + name)].decode(errors="replace"), *rest)


def thread_local_size(file: bytes) -> int:
    """Only `__shared__` variables are thread-local in a kernel's library."""
    return sum(section.size for section in sections(file) if section.flags & _THREAD_LOCAL)


def has_writable_data(file: bytes) -> bool:
    """For an object file, which has none of the C runtime's. `__constant__` variables have sections of their own."""
    return any(
        section.size and section.name.startswith((".data", ".bss")) and not section.name.startswith(".data.rel.ro")
        for section in sections(file)
    )


def words(file: bytes, name: str) -> tuple[int, ...]:
    """The contents of a section, as 64-bit integers."""
    (section,) = (each for each in sections(file) if each.name == name)
    return struct.unpack_from(f"<{section.size // 8}Q", file, section.start)
