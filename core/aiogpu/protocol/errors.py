"""The errors that only a service has, and how any error crosses the wire."""

import builtins

import msgspec

from aiogpu.base import errors
from aiogpu.base.errors import ArgumentError, ClosedError, Error

MALFORMED = (msgspec.DecodeError, RecursionError, UnicodeError, OverflowError, MemoryError)  # what msgspec raises


class ProtocolError(Error):
    """The peer sent something that the wire format does not allow."""


class UnauthorizedError(Error):
    """The token is missing or wrong."""


class ForbiddenError(Error):
    """The token's holder may not do this."""


class NotFoundError(Error):
    """The server knows no such id, function or route."""


class TooLargeError(ArgumentError):
    """A request, or its result, is over one of the server's limits."""


class CancelledError(Error):
    """The job was cancelled before it started."""


class TornDownError(ClosedError):
    """The resident has ended."""


class DisconnectedError(ClosedError):
    """The server cannot be reached. A call that was under way may or may not have run."""


_OURS = {
    name: kind
    for name, kind in {**vars(errors), **globals()}.items()
    if isinstance(kind, type) and issubclass(kind, Error)
}


def unloaded_error(model: str) -> NotFoundError:
    return NotFoundError(f"the model {model!r} has been unloaded")


def describe(error: BaseException) -> tuple[str, str]:
    """Returns the error's type name and message, as they are sent."""
    return type(error).__name__, str(error).encode(errors="replace").decode()


def rebuild(name: str, message: str) -> Exception:
    """Returns the exception for a type name and a message. aiogpu's types and most built-in ones are preserved."""
    kind = _OURS.get(name) or getattr(builtins, name, None)
    is_plain = isinstance(kind, type) and issubclass(kind, Exception) and not name.startswith(("Stop", "Unicode"))
    if kind is not None and is_plain and kind is not ExceptionGroup:
        return kind(message)
    return Error(f"{name}: {message}")
