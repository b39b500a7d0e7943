"""PyTorch's thread-local state, which must be carried from the caller's thread to a function's."""

import contextlib
import ctypes
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from aiogpu.base.libraries import imported

_AUTOCAST_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    """The grad, inference and autocast modes of a thread. The defaults are those of a new one."""

    grad: bool = True
    inference: bool = False
    autocast: tuple[Any, ...] = (None,) * len(_AUTOCAST_DEVICES)  # a dtype for each device that has it on


_WITHOUT_AUTOCAST = {(grad, inference): Modes(grad, inference) for grad in (True, False) for inference in (True, False)}
DEFAULT_MODES = _WITHOUT_AUTOCAST[True, False]


def current_modes() -> Modes:
    if (torch := imported("torch")) is None:
        return DEFAULT_MODES
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    modes = _WITHOUT_AUTOCAST[grad, inference]
    if torch._C._is_any_autocast_enabled():  # noqa: SLF001  # The public calls take five times as long.
        is_on = torch.is_autocast_enabled
        autocast = tuple(torch.get_autocast_dtype(each) if is_on(each) else None for each in _AUTOCAST_DEVICES)
        return modes._replace(autocast=autocast)
    return modes


def no_grad() -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if (torch := imported("torch")) is None else torch.no_grad()


def version(value: Any) -> int | None:
    """A tensor's count of writes, or None for what keeps no such count."""
    is_counted = (
        (torch := imported("torch")) is not None and isinstance(value, torch.Tensor) and not value.is_inference()
    )
    return value._version if is_counted else None  # noqa: SLF001


def is_constant(value: object) -> bool:
    return (torch := imported("torch")) is not None and isinstance(value, torch.dtype | torch.device)


def in_modes(modes: Modes) -> contextlib.AbstractContextManager[object]:
    now = current_modes()
    if modes == now:
        return contextlib.nullcontext()
    if now is DEFAULT_MODES and not modes.grad and modes.autocast == now.autocast:  # the usual switch, made cheaply
        torch = imported("torch")
        return torch.inference_mode() if modes.inference else torch.no_grad()  # type: ignore[no-any-return]
    return _switched(now, modes)


@contextlib.contextmanager
def _switched(old: Modes, new: Modes) -> Iterator[None]:
    torch = imported("torch")
    with contextlib.ExitStack() as stack:
        if new.inference != old.inference:
            stack.enter_context(torch.inference_mode(new.inference))
        stack.enter_context(torch.set_grad_enabled(new.grad))
        for device, before, dtype in zip(_AUTOCAST_DEVICES, old.autocast, new.autocast, strict=True):
            if dtype != before:
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        yield


def repair_graph_tables() -> None:
    """Lets this thread run `torch.compile(mode="reduce-overhead")`, and then end, before PyTorch 2.13.

    Those versions keep the tables of such graphs only for the thread that imported them, and fail an assertion on any
    other. And they drop one reference too many to those tables when that thread ends, which corrupts the heap.
    """
    trees = imported("torch._inductor.cudagraph_trees")
    if trees is None or hasattr(trees, "_initialize_tls") or hasattr(trees.local, "is_repaired"):
        return
    local, trees.local.is_repaired = trees.local, True
    if hasattr(local, "tree_manager_containers"):
        for table in (local.tree_manager_containers, local.tree_manager_locks):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))
    else:
        local.tree_manager_containers, local.tree_manager_locks = {}, defaultdict(threading.Lock)
