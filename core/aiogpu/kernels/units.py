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


def batched_unit(kernel: Kernel, signature: Signature) -> Unit:
    """Its one entry takes the address of an array of `Signature.pack_row`s, and runs row `blockIdx.z`."""
    function = f"&{kernel.entry()}"
    fields = [
        f"aiogpu::row_field<aiogpu::parameter_of<{function}, {position}>, {offset}>"
        for position, offset in enumerate(signature.offsets)
    ]
    entry = f"aiogpu::batched<{', '.join([function, str(signature.row_size), *fields])}>"
    return _unit(kernel, "wrappers.cuh", [entry], ())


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
