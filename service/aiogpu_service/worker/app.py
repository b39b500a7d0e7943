"""The operator's `--app`. Every worker imports it as it was when the first one started, whatever happens to its files.

The first worker copies the source of the operator's own modules to shared memory, and all import from that copy.
"""

import contextlib
import fcntl
import importlib
import importlib.util
import linecache
import logging
import os
import pkgutil
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType

import msgspec

from aiogpu import ArgumentError, Function

_IMPORT = re.compile(rb"\bfrom[ \t]+(\w+)[\w.]*[ \t]+import\b|\bimport[ \t]+([\w., \t]+)")
_FIRST_NAME = re.compile(rb"(?:^|,)\s*(\w+)")

_log = logging.getLogger("aiogpu")


class _Module(msgspec.Struct):
    """A namespace package has no path, and a plain module has no folders."""

    path: str | None
    source: bytes
    folders: list[str] | None


class _Copy(msgspec.Struct):
    """The working directory, and the operator's modules by name."""

    folder: str
    modules: dict[str, _Module]


class _Importer:
    """A finder for `sys.meta_path`. A module keeps its `__file__`, so it still finds the data that lies beside it."""

    def __init__(self, modules: dict[str, _Module]) -> None:
        self._modules = modules

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if (module := self._modules.get(name)) is None:
            return None
        spec = ModuleSpec(name, None if module.path is None else _Loader(name, module), origin=module.path)
        spec.has_location, spec.submodule_search_locations = module.path is not None, module.folders
        return spec


class _Loader(SourceFileLoader):
    """Reads neither the file nor its cached bytecode."""

    def __init__(self, name: str, module: _Module) -> None:
        super().__init__(name, str(module.path))
        self._source = module.source

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)

    def get_code(self, fullname: str | None) -> CodeType:
        code = self.source_to_code(self._source, self.path)
        lines = importlib.util.decode_source(self._source).splitlines(keepends=True)
        linecache.cache[self.path] = len(self._source), None, lines, self.path  # Triton compiles what `inspect` shows.
        return code


def load_functions(app: str | None, descriptor: int) -> dict[str, Function]:
    """`descriptor` is that of a file in memory, which all the workers of a front or an actor share."""
    if app is None:
        return {}
    try:
        copy = _shared_copy(app, descriptor)
        sys.path.insert(0, copy.folder)
        sys.meta_path.insert(0, _Importer(copy.modules))
        found = {each for each in vars(importlib.import_module(app)).values() if isinstance(each, Function)}
    except Exception as error:
        if not isinstance(error, ModuleNotFoundError):
            _log.exception("the app %s did not import", app)
        raise ArgumentError(f"the app {app} did not import: {error!r}") from None
    functions = {each.name: each for each in found}
    if not found or len(functions) < len(found):
        raise ArgumentError(f"the app {app} must have one or more @aiogpu.function objects, with different names")
    return functions


def _shared_copy(app: str, descriptor: int) -> _Copy:
    """The first worker to get the lock fills the file."""
    with open(descriptor, "r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        file.seek(0)
        if not (encoded := file.read()):
            file.write(encoded := msgspec.msgpack.encode(_copy(app)))
    return msgspec.msgpack.decode(encoded, type=_Copy)


def _copy(app: str) -> _Copy:
    """Takes the app, its neighbours, and whatever they seem to import that is not installed. Too much does no harm."""
    sys.path.insert(0, folder := os.getcwd())
    try:
        root, modules = app.partition(".")[0], dict[str, _Module]()
        names, seen = {root}, set(sys.modules)
        while names:
            seen.add(name := names.pop())
            spec = importlib.util.find_spec(name) if name else None
            places = [] if spec is None else list(spec.submodule_search_locations or filter(None, [spec.origin]))
            if spec is None or not places or (name != root and not all(map(_is_own, places))):
                continue
            found = dict(_read(name, spec.origin, places if spec.submodule_search_locations else None))
            modules |= found
            names.update(each for module in found.values() for each in _imported(module.source))
            if name == root:  # They may be imported by a name that is computed.
                names.update(each.name for each in pkgutil.iter_modules([os.path.dirname(places[0])]))
            names = {each for each in names - seen if each.isidentifier()}
        return _Copy(folder, modules)
    finally:
        sys.path.remove(folder)


def _is_own(path: str) -> bool:
    installed = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    if not os.path.isabs(path) or any(map(Path(path).is_relative_to, installed)):
        return False
    folder = Path(path).parent  # `pip install --target` may have filled any folder on the path.
    return folder == Path.cwd() or not any(folder.glob("*.dist-info"))


def _imported(source: bytes) -> Iterator[str]:
    for package, listed in _IMPORT.findall(source):
        yield from (name.decode() for name in _FIRST_NAME.findall(package or listed))


def _read(name: str, path: str | None, folders: list[str] | None) -> Iterator[tuple[str, _Module]]:
    """A module of Python source, and all those under it. What cannot be read is left to the usual import."""
    with contextlib.suppress(OSError):
        if path is None or path.endswith(".py"):
            yield name, _Module(path, b"" if path is None else Path(path).read_bytes(), folders)
        children = {entry.stem: None for folder in folders or () for entry in Path(folder).iterdir() if _is_code(entry)}
        for child in children:
            if (spec := _find_in(folders or [], child)) is not None:
                inner = [os.path.join(each, child) for each in folders or () if os.path.isdir(Path(each, child))]
                is_package = spec.submodule_search_locations is not None
                yield from _read(f"{name}.{child}", spec.origin, inner if is_package else None)


def _is_code(entry: Path) -> bool:
    is_named_so = entry.stem.isidentifier() and entry.stem not in ("__init__", "__pycache__")
    return is_named_so and (entry.suffix == ".py" or (not entry.suffix and any(entry.glob("*.py"))))


def _find_in(folders: list[str], name: str) -> ModuleSpec | None:
    finders = filter(None, map(pkgutil.get_importer, folders))
    return next(filter(None, (finder.find_spec(name) for finder in finders)), None)
