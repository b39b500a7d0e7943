"""Python functions that have a name, or state."""

import functools
import threading
from collections.abc import Callable
from typing import Any, overload

from aiogpu.errors import ArgumentError
from aiogpu.kernels.values import show


class Function:
    """What `aiogpu.function` makes. Called directly, it is the plain function."""

    def __init__(self, body: Callable[..., Any], name: str | None, setup: Callable[[], Any] | None) -> None:
        if not callable(body) or not (setup is None or callable(setup)):
            raise ArgumentError(f"a function and its setup must be callable, got {show(body)} and {show(setup)}")
        functools.update_wrapper(self, body)
        self.body = body
        self.name = name or name_of(body)
        self.setup = setup
        self._setting_up = threading.Lock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.body(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Function {self.name}>"

    def bind(self, states: dict[object, Any], settle: Callable[[], object]) -> Callable[..., Any]:
        """With the state of one device. `settle` waits for the setup's work, since other streams will use it."""
        if self.setup is None:
            return self.body
        if self not in states:
            with self._setting_up:
                if self not in states:
                    state = self.setup()
                    settle()
                    states[self] = state
        return functools.partial(self.body, states[self])


@overload
def function(body: Callable[..., Any], /) -> Function: ...
@overload
def function(
    *, name: str | None = None, setup: Callable[[], Any] | None = None
) -> Callable[[Callable[..., Any]], Function]: ...
def function(body: Any = None, /, *, name: str | None = None, setup: Callable[[], Any] | None = None) -> Any:
    """Names a function. `setup` runs once on each device, and what it returns is the function's first argument."""
    return functools.partial(Function, name=name, setup=setup) if body is None else Function(body, name, setup)


def name_of(work: object) -> str:
    return work.name if isinstance(work, Function) else getattr(work, "__name__", None) or type(work).__name__
