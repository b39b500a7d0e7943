"""What we ask a toolchain to compile for a kernel: its source, behind a header of ours."""

import functools
import json
from collections.abc import Sequence
from importlib import resources

from aiogpu.backends.interface import Unit
from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.signature import Signature


def plain_unit(kernel: Kernel, entries: Sequence[str]) -> Unit:
    """Its answers describe each entry, and then each constant."""
    queries = [f"aiogpu::describe_kernel<decltype(&{entry})>" for entry in entries]
    queries += [f"aiogpu::describe_variable<decltype({variable})>" for variable in kernel.constants]
    return _unit(kernel, "signature.cuh", entries, queries)


def wrapped_unit(kernel: Kernel, signature: Signature, *, signalling: bool) -> Unit:
    """Its entries are the batched wrapper and, if asked for, the signalling one."""
    function = f"&{kernel.entry()}"
    types = [f"aiogpu::parameter_of<{function}, {each.position}>" for each in signature.parameters]
    fields = [f"aiogpu::row_field<{each}, {offset}>" for each, offset in zip(types, signature.offsets, strict=True)]
    entries = [f"aiogpu::batched<{', '.join([function, str(signature.row_size), *fields])}>"]
    if signalling:
        entries.append(f"aiogpu::signalling<{', '.join([function, *types])}>")
    return _unit(kernel, "wrappers.cuh", entries, ())


def _unit(kernel: Kernel, header: str, entries: Sequence[str], queries: Sequence[str]) -> Unit:
    include, filename = f"aiogpu_{header}", json.dumps(kernel.filename, ensure_ascii=False)
    return Unit(
        source=f'#include "{include}"\n#line 1 {filename}\n{kernel.source}\n',
        headers={**kernel.headers, include: _header(header)},
        options=kernel.options,
        entries=tuple(entries),
        variables=tuple(kernel.constants),
        queries=tuple(queries),
    )


@functools.cache
def _header(name: str) -> str:
    return resources.files("aiogpu.kernels").joinpath(name).read_text(encoding="utf-8")
