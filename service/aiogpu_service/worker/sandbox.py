"""Hides all but a few files from this process, for good. The process must have only one thread.

No filter on a source can do that: macros can spell any `#include`.
"""

import ctypes
import os
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path

from aiogpu import CompileError

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_FIRST_RIGHTS, _REFER = (1 << 13) - 1, 1 << 13
_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC = 0x1000, 0x4000

_libc = ctypes.CDLL(None, use_errno=True)


def confine(readable: Sequence[str], writable: Sequence[str], *, runs_programs: bool) -> None:
    readable, writable = ([path for path in paths if os.path.exists(path)] for paths in (readable, writable))
    try:
        landlock(readable, writable)
    except OSError as no_landlock:
        try:
            # Zig finds itself through /proc. From another user namespace, that shows nothing secret of other processes.
            new_root([*readable, *writable, *["/proc"] * runs_programs])
        except OSError as no_namespace:
            raise CompileError(
                f"this server cannot hide its files from a compiler, so it compiles nothing: it has neither Landlock "
                f"({no_landlock.strerror}) nor user namespaces ({no_namespace.strerror}). "
                "If token holders may read all that the server can, its operator can set AIOGPU_SANDBOX=false"
            ) from None


def landlock(readable: Sequence[str], writable: Sequence[str]) -> None:
    version = _check(_libc.syscall(_CREATE_RULESET, None, 0, 1))
    everything = _FIRST_RIGHTS | (_REFER if version >= 2 else 0)
    ruleset = _check(_libc.syscall(_CREATE_RULESET, struct.pack("Q", everything), 8, 0))
    try:
        for paths, rights in ((readable, _EXECUTE | _READ_FILE | _READ_DIR), (writable, everything)):
            for path in paths:
                allowed = rights if os.path.isdir(path) else rights & (_EXECUTE | _WRITE_FILE | _READ_FILE)
                descriptor = os.open(path, os.O_PATH)
                _check(_libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", allowed, descriptor), 0))
                os.close(descriptor)
        _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        _check(_libc.syscall(_RESTRICT_SELF, ruleset, 0))
    finally:
        os.close(ruleset)


def new_root(paths: Sequence[str]) -> None:
    """A root that holds only these paths, in a mount namespace of its own."""
    user, group, here = os.getuid(), os.getgid(), os.getcwd()
    _check(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        if (file := Path("/proc/self", name)).exists():
            file.write_text(text)
    root = tempfile.mkdtemp()
    _check(_libc.mount(b"tmpfs", os.fsencode(root), b"tmpfs", 0, None))
    for path in sorted(set(paths)):
        target = Path(root + os.path.abspath(path))
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            (target.mkdir if os.path.isdir(path) else target.touch)()
        _check(_libc.mount(os.fsencode(path), bytes(target), None, _MS_BIND | _MS_REC, None))
    os.chroot(root)
    os.chdir(here if os.path.isdir(here) else "/")


def _check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
