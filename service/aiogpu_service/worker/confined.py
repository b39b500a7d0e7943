"""The process that compiles. It says whether it could be confined, and then answers units with binaries or errors."""

import contextlib
import importlib.util
import math
import os
import resource
import select
import shutil
import signal
import sys
import threading
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from aiogpu import CompileError
from aiogpu.backends import cpu
from aiogpu.backends.cpu.compiler import find_compiler
from aiogpu.backends.cpu.toolchain import HostToolchain
from aiogpu.backends.interface import SourceError, Toolchain, Unit
from aiogpu_service.worker import sandbox

_LONGEST_LOG = 64 << 10
_SYSTEM = ("/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives", "/usr/local/include")
_USR = ("bin", "include", "lib", "lib64", "libexec")


def _host() -> tuple[Toolchain, list[str], list[str]]:
    """The toolchain, what it must read, and what it must write."""
    compiler = Path(find_compiler().compile[0])
    prefixes = {Path("/usr"), compiler.resolve().parent.parent} if compiler.name != "zig" else {Path("/usr")}
    readable = [*_SYSTEM, *(str(prefix / name) for prefix in prefixes for name in _USR), str(compiler.parent)]
    writable = [os.getcwd(), "/dev/null"]
    if compiler.name == "zig":
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "zig")
        writable.append(os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", str(cache)))
        os.makedirs(writable[-1], exist_ok=True)
    return HostToolchain(), [*readable, str(Path(cpu.__file__).parent.parent)], writable


def _nvrtc(arch: str) -> tuple[Toolchain, list[str], list[str]]:
    cuda = importlib.import_module("aiogpu.backends.cuda.nvrtc")
    toolchain: Toolchain = cuda.Nvrtc(arch)
    toolchain.compile(Unit("__global__ void k() {}", {}, (), ("k",)))  # This loads all the libraries that it needs.
    return toolchain, list(cuda.headers.cuda_directories()), []


def _descendants(process: int | str) -> list[int]:
    with contextlib.suppress(OSError):
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
        return [each for child in children for each in (int(child), *_descendants(child))]
    return []


def _clean_up_after(compiler: int, folder: str) -> None:
    """Removes the folder and exits once the compiler has ended. A worker that was killed could not remove it."""
    os.waitpid(compiler, 0)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _watch(connection: Connection, compiler: int, folder: str) -> None:
    """Kills the compiler and its descendants when the worker hangs up or dies. Runs outside the sandbox."""
    threading.Thread(target=_clean_up_after, args=[compiler, folder], daemon=True).start()
    poller = select.poll()
    poller.register(connection.fileno(), select.POLLRDHUP)
    poller.poll()
    for process in (*_descendants(compiler), compiler):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)
    threading.Event().wait()


def _answer(connection: Connection, toolchain: Toolchain, seconds: float) -> None:
    unit = msgspec.msgpack.decode(connection.recv_bytes(), type=Unit)
    # A backstop that children inherit. The worker's clock comes first.
    allowed = math.ceil(sum(os.times()[:2]) + 2 * seconds)
    resource.setrlimit(resource.RLIMIT_CPU, (allowed, resource.getrlimit(resource.RLIMIT_CPU)[1]))
    try:
        outcome: object = toolchain.compile(unit)
    except Exception as error:
        log = str(error) if isinstance(error, CompileError) else f"the compiler failed: {error!r}"
        outcome = log[:_LONGEST_LOG].encode(errors="replace").decode(), isinstance(error, SourceError)
    connection.send_bytes(msgspec.msgpack.encode(outcome))


def main(descriptor: str, target: str, folder: str, is_sandboxed: str, seconds: str, memory: str) -> None:
    connection = Connection(int(descriptor))
    try:
        toolchain, readable, writable = _host() if target == "cpu" else _nvrtc(target)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of threads, which are idle
            compiler = os.fork()  # The child has one thread, whatever a library has started.
        if compiler:
            _watch(connection, compiler, folder)
        if int(is_sandboxed):
            sandbox.confine(readable, writable, runs_programs=target == "cpu")
    except (CompileError, OSError) as error:
        return connection.send_bytes(str(error).encode())
    resource.setrlimit(resource.RLIMIT_DATA, (int(memory), int(memory)))
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(memory), int(memory)))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(EOFError, OSError):
        connection.send_bytes(b"")
        while True:
            _answer(connection, toolchain, float(seconds))
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
