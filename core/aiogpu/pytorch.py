"""PyTorch's state that belongs to a thread, and so must be carried from the caller's to a function's."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from aiogpu.libraries import imported

_AUTOCAST_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    """The grad, inference and autocast modes of a thread. The defaults are those of a new one."""

    grad: bool = True
    inference: bool = False
    autocast: tuple[Any, ...] = (None,) * len(_AUTOCAST_DEVICES)  # a dtype for each device that has it on


DEFAULT_MODES = Modes()


def current_modes() -> Modes:
    if (torch := imported("torch")) is None:
        return DEFAULT_MODES
    autocast = [
        torch.get_autocast_dtype(each) if torch.is_autocast_enabled(each) else None for each in _AUTOCAST_DEVICES
    ]
    return Modes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), tuple(autocast))


def in_modes(modes: Modes) -> contextlib.AbstractContextManager[object]:
    now = current_modes()
    return contextlib.nullcontext() if modes == now else _switched(now, modes)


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


def allow_compiled_graphs() -> None:
    """Lets this thread run `torch.compile(mode="reduce-overhead")`.

    PyTorch 2.11 keeps the tables of those graphs only for the first thread that uses them, and fails an assertion on
    any other. It looks for them here too, which is how it serves its own threads.
    """
    torch = imported("torch")
    if torch is not None and not torch._C._is_key_in_tls("tree_manager_containers"):
        torch._C._stash_obj_in_tls("tree_manager_containers", {})
        torch._C._stash_obj_in_tls("tree_manager_locks", defaultdict(threading.Lock))
