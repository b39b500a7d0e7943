"""Rewriting of the parts of CUDA C++ that headers cannot imitate.

It works on preprocessed text, so macros hide nothing from it.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from aiogpu.backends import cpp
from aiogpu.backends.interface import SourceError

_LINE_MARKER = re.compile(r'^# (\d+) "(.*)"([ \d]*)\n', re.MULTILINE)

_CLANG = re.compile(r"\baiogpu_clang = (\d+)")
_BOUNDS = re.compile(r"__bounds_begin__(.*?)__bounds_end__", re.DOTALL)
_STORAGE = re.compile(r"\b(?:extern|thread_local)\b|\n")
_DYNAMIC_SHARED = re.compile(r"\b(?:extern\b[^{};]*?\bthread_local|thread_local\b[^{};]*?\bextern)\b[^{};]*")
_ARRAY = re.compile(r"(\w+)((?:\s*\[[^\]]*\])+)")
# A host compiler may take `__restrict__` to mean that nothing changes across a barrier.
_DROPPED = re.compile(rf"__global__\b|{_BOUNDS.pattern}|__restrict(?:__)?\b(?=\s+\w)", re.DOTALL)
# The count of an `unroll` may be a macro, which the preprocessor leaves unexpanded and then forgets. A `comment` asks
# the linker for a library of the host's.
_DROPPED_PRAGMAS = ("unroll", "comment")

_ASSEMBLY = re.compile(r'\b(?:asm|__asm|__asm__)\b[\w\s]*\((?!\s*""\s*[:)])')
_GRID_Z = re.compile(r"\b(?:blockIdx|gridDim)\b(?!\s*\.\s*[xy]\b)|\b(?:this_grid|grid_group|group_index)\b")

# Looked for only in the compiler's errors, because a program may well have a `texture` of its own.
_UNSUPPORTED = {
    "CUB": r"\bcub/|'cub'",
    "Thrust": r"\bthrust/|'thrust'",
    "cuRAND": r"\bcurand",
    "textures and surfaces": r"\b(?:cuda(?:Texture|Surface)Object_t|(?:tex|surf)(?:[123]D|Cubemap)\w*|texture_\w+\.h)",
    "WMMA": r"\b(?:mma\.h|nvcuda|wmma)\b",
    "clusters": r"\b(?:this_cluster|cluster_group|__cluster\w+)",
    "asynchronous copies": r"\b(?:memcpy_async|cuda_pipeline|__pipeline_\w+|cuda/pipeline|cuda_awbarrier)",
    "this part of libcu++": r"\bcuda/\w+",
    "8-bit and smaller floats": r"\bcuda_fp[468]\.h",
}
# A name that looks like CUDA's, in the words of clang and of g++.
_CUDA_NAME = r"'(__[a-z]\w+|CUDART_\w+|(?:cyl_bessel_i[01]|erfcx|[jy]n|rnorm|rnorm4d)f?|u?ll(?:min|max))'"
_GROUPS = r"'(?:cg|cooperative_groups)\b"
_MISSING = re.compile(
    rf"(?:undeclared identifier|unknown type name|no arguments to) {_CUDA_NAME}|{_CUDA_NAME} (?:was not|does not name)"
    rf"|named '(\w+)' in (?:namespace )?{_GROUPS}|'(\w+)' is not a member of {_GROUPS}"
    r"|cooperative_groups::.* has no member named '(\w+)'|\b(cuda_\w+\.h)(?:' file not found|: No such file)"
)

_LAUNCH = re.compile(r"(?<!operator)<<<")
# `s[t] += s[t + 16]; s[t] += s[t + 8];` is right only if a warp runs in lockstep, and here it would be silently wrong.
_LOCKSTEP = re.compile(
    r"\b(\w+)\[([\w.]+)\]\s*\S?=[^;]*\b\1\[\2\s*\+\s*16\][^;]*;[^;]*\b\1\[\2\]\s*\S?=[^;]*\b\1\[\2\s*\+\s*8\]"
    # The same as a loop that halves the distance, and has that one statement.
    r"|;\s*(\w+)\s*(?:>>=\s*1|/=\s*2)\s*\)\s*(\{)?[^;{}]*\b(\w+)\[([\w.]+)\]\s*\S?=[^;]*\b\5\[\6\s*\+\s*\3\][^;]*;"
    r"(?(4)\s*\})"
)
_VOLATILE = re.compile(r"\bvolatile\b")


class Source:
    """A preprocessed unit."""

    def __init__(self, text: str, our_headers: Path) -> None:
        self._text = text
        self._code = cpp.code_of(text).replace("#", " ")
        self._statements = list(cpp.statements(self._code))
        self._kernel_heads = [each for each in self._statements if each.terminator == "{" and each.is_kernel]
        markers = list(_LINE_MARKER.finditer(text))
        self._system = {marker[2] for marker in markers if {"1", "3"} <= set(marker[3].split())}
        self._stretches = [  # the file, first line and offsets of each that is not from our headers
            (marker[2], int(marker[1]), marker.end(), end)
            for marker, end in zip(markers, [*(each.start() for each in markers[1:]), len(text)], strict=True)
            if not marker[2].startswith(str(our_headers))
        ]
        self.clang_version = int(found[1]) if (found := _CLANG.search(text)) else 0  # 0 for another compiler

    @property
    def reads_grid_z(self) -> bool:
        """True unless every mention of the grid outside our headers is plainly of its x or y."""
        return any(_GRID_Z.search(self._code, start, end) for _, _, start, end in self._stretches)

    def defines_kernel(self, entry: str) -> bool:
        name = entry.partition("<")[0].rpartition("::")[2].strip()
        return any(re.search(rf"\b{re.escape(name)}\b", head.text) for head in self._kernel_heads)

    def to_host(self, labels_locals: bool) -> str:
        """Returns the source as plain C++, with the same line numbers."""
        refused = {"inline PTX": _ASSEMBLY, "launches from a kernel": _LAUNCH}
        if self._find(_VOLATILE):  # Without it, the same lines are one thread's own sums.
            refused["a warp reduction with no `__syncwarp()` between its steps"] = _LOCKSTEP
        for feature, pattern in refused.items():
            if place := self._find(pattern):
                raise SourceError(f"{place}: {_refusal(feature)}")
        return cpp.replace(self._text, self._edits(labels_locals))

    def _edits(self, labels_locals: bool) -> Iterator[tuple[int, int, str]]:
        for match in _DROPPED.finditer(self._code):
            yield *match.span(), ""
        for each in cpp.directives(self._text):
            if each.name == "pragma" and each.first_word in _DROPPED_PRAGMAS:
                yield each.start, each.end, ""
        for head in self._kernel_heads:
            bounds, body = " ".join("".join(_BOUNDS.findall(head.text)).split()), head.start + len(head.text) + 1
            yield body, body, f"if (::aiogpu::cpu::report_bound({bounds})) return;"
        for statement in self._statements:
            for match in _DYNAMIC_SHARED.finditer(statement.text) if "thread_local" in statement.text else ():
                declaration = _STORAGE.sub(" ", match[0])
                if labels_locals or (statement.is_outermost and "{" not in statement.text):
                    declaration = "extern __thread" + _ARRAY.sub(r'\g<0> __asm__("aiogpu_dynamic_shared")', declaration)
                else:
                    declaration = _ARRAY.sub(r"(&\1)\2 = ::aiogpu::cpu::DynamicShared()", declaration)
                yield statement.start + match.start(), statement.start + match.end(), declaration

    def _find(self, pattern: re.Pattern[str]) -> str | None:
        """The file and line of the first match in the user's own code."""
        for file, line, start, end in self._stretches:
            if file not in self._system and (match := pattern.search(self._code, start, end)):
                line += self._text.count("\n", start, match.start())
                return f"{file}:{line}"
        return None


def explain(log: str) -> str:
    """A compiler's log, led by the name of the unsupported feature that it complains of, if any."""
    errors = "\n".join(re.findall(r"\berror: (.*)", log))
    for feature, pattern in _UNSUPPORTED.items():
        if re.search(pattern, errors):
            return f"{_refusal(feature)}\n{log}"
    if missing := _MISSING.search(errors):
        return f"{_refusal(''.join(missing.groups('')))}\n{log}"
    return log


def _refusal(feature: str) -> str:
    return f"the CPU device does not support {feature}; use a GPU, or add a branch under `#ifdef __AIOGPU_CPU__`"
