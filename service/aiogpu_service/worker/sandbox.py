"""Hides all but a few files from this process, for good. The process must have only one thread.

No filter on a source can do that: macros can spell any `#include`.
"""

import ctypes
import errno
import os
import shutil
import struct
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from aiogpu import CompileError

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_FIRST_RIGHTS, _REFER = (1 << 13) - 1, 1 << 13
_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC = 0x1000, 0x4000
_NOBODY = 65534

Means = Callable[[Sequence[str], Sequence[str]], None]  # what may be read, and what may be written

_libc = ctypes.CDLL(None, use_errno=True)


def confine(readable: Sequence[str], writable: Sequence[str], *, runs_programs: bool) -> None:
    readable, writable = ([path for path in paths if os.path.exists(path)] for paths in (readable, writable))
    means = MEANS[find_means(runs_programs=runs_programs)]
    if means is new_root and runs_programs:
        # Zig finds itself through /proc. From another user namespace, that shows nothing secret of other processes.
        readable = [*readable, "/proc"]
    means(readable, writable)


def find_means(*, runs_programs: bool) -> str:
    """Returns the name of the first of `MEANS` that works on this system."""
    # A compiler that is a program of its own needs /proc and the system's libraries, which are too much to copy.
    names = [name for name, means in MEANS.items() if not (runs_programs and means is copied_root)]
    failures = []
    for name in names:
        if not (number := _try(MEANS[name])):
            return name
        failures.append(f"{name} ({os.strerror(number)})")
    raise CompileError(
        f"this server cannot hide its files from a compiler, so it compiles nothing: it tried {', '.join(failures)}. "
        "If token holders may read all that the server can, its operator can set AIOGPU_SANDBOX=false"
    )


def _try(means: Means) -> int:
    """Tests a means, and returns the error number or 0.

    A child process does so, since even a means that fails half way cannot be undone.
    """
    with tempfile.TemporaryDirectory() as folder:
        shown, hidden = Path(folder, "shown"), Path(folder, "hidden")
        shown.touch()
        hidden.touch()
        if child := os.fork():
            return abs(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        number = errno.EPERM
        try:
            tempfile.tempdir = folder
            means([str(shown)], [])
            shown.read_bytes()
            try:
                hidden.read_bytes()
            except OSError:
                number = 0
        except OSError as error:
            number = error.errno or number
        finally:
            os._exit(number)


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


def new_root(readable: Sequence[str], writable: Sequence[str]) -> None:
    """Chroots into a root that holds only these paths, in new user and mount namespaces."""
    user, group, here = os.getuid(), os.getgid(), os.getcwd()
    _check(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        if (file := Path("/proc/self", name)).exists():
            file.write_text(text)
    root = tempfile.mkdtemp()
    _check(_libc.mount(b"tmpfs", os.fsencode(root), b"tmpfs", 0, None))
    for path in sorted({*readable, *writable}):
        target = Path(root + os.path.abspath(path))
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            (target.mkdir if os.path.isdir(path) else target.touch)()
        _check(_libc.mount(os.fsencode(path), bytes(target), None, _MS_BIND | _MS_REC, None))
    os.chroot(root)
    os.chdir(here if os.path.isdir(here) else "/")


def copied_root(readable: Sequence[str], writable: Sequence[str]) -> None:
    """Chroots into copies of these paths, as a user who cannot leave or write.

    For root, where nothing can be mounted.
    """
    assert not writable
    os.umask(0o022)
    root = tempfile.mkdtemp()
    os.chmod(root, 0o755)
    for path in map(os.path.abspath, readable):
        _copy(path, root + path)
    os.chroot(root)
    os.chdir("/")
    os.setgroups([])
    os.setresgid(_NOBODY, _NOBODY, _NOBODY)
    os.setresuid(_NOBODY, _NOBODY, _NOBODY)  # With root go its capabilities, and so the way out of a chroot.


def _copy(source: str, target: str) -> None:
    """Copies a tree, following links. Modes are not copied, since `nobody` must be able to read it all."""
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
        for name in os.listdir(source):
            _copy(f"{source}/{name}", f"{target}/{name}")
    elif os.path.isfile(source) and not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.copyfile(source, target)


MEANS: dict[str, Means] = {"Landlock": landlock, "a user namespace": new_root, "a chroot": copied_root}


def _check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
