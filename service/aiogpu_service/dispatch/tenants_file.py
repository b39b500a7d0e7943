"""The tenants file: its format, and how it is read and changed. It holds only hashes of tokens."""

import bisect
import contextlib
import fcntl
import hashlib
import itertools
import os
import re
import secrets
import shutil
import tomllib
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import tomlkit
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable, Table

from aiogpu import ArgumentError
from aiogpu.base.values import show
from aiogpu_service.dispatch.tenant import OPERATOR
from aiogpu_service.settings import Bytes, Limit

VERSION = 1

_LARGEST = 1 << 20  # bytes, which is thousands of tenants
_NAME = re.compile(r"\w[\w.-]{0,63}")

_Key = Sequence[int | str]  # the names of the tables around a key, and then its own


class TenantEntry(BaseModel):
    """One tenant's table. A limit that it leaves out is the server's setting of that name."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    token_sha256: Annotated[str, StringConstraints(pattern="^[0-9a-fA-F]{64}$", to_lower=True)]
    kernels: bool = False
    share: float = Field(1, ge=0.001, le=1e6)
    max_priority: int = 0
    max_pending: Limit | None = None
    max_pending_bytes: Bytes | None = None
    max_data_bytes: Bytes | None = None

    @property
    def limits(self) -> dict[str, int]:
        return self.model_dump(include={"max_pending", "max_pending_bytes", "max_data_bytes"}, exclude_none=True)


class _Document(BaseModel):
    """The whole file."""

    model_config = ConfigDict(extra="forbid", strict=True)

    version: int
    tenants: dict[str, TenantEntry] = {}


def hash_token(token: bytes) -> str:
    """Returns a token's hash. Tokens are random and long, so it needs neither a salt nor to be slow."""
    return hashlib.sha256(token).hexdigest()


def read_tenants(path: Path) -> dict[str, TenantEntry]:
    """Returns the tenants by name, or raises an error that names the line of the first mistake."""
    return _parse(path, _read(path))


def add_tenant(path: Path, name: str, **rights: Any) -> str:
    """Adds a tenant to the file, which it creates if need be, and returns the tenant's new token."""
    name, token = unicodedata.normalize("NFC", name), secrets.token_urlsafe(32)

    def add(document: Any) -> str:
        tenants = document.get("tenants", {})
        if problem := _name_problem(name, {folded(each): each for each in tenants}):
            raise ArgumentError(problem)
        table = {"token_sha256": hash_token(token.encode()), **rights}
        try:
            TenantEntry.model_validate(table)
        except ValidationError as error:
            raise ArgumentError(_explain(error)[1]) from None
        if isinstance(tenants, InlineTable):  # No later line may add to one.
            tenants[name] = table
            return str(document.as_string())
        # tomlkit would put the table among any dotted keys, and so make those that follow its own.
        return f"{document.as_string().rstrip()}\n\n{tomlkit.dumps({'tenants': {name: table}})}"

    _edit(path, name, add, is_added=True)
    return token


def remove_tenant(path: Path, name: str) -> None:
    def remove(document: Any) -> str:
        names = {folded(each): each for each in document.get("tenants", ())}
        if folded(name) not in names:
            raise ArgumentError(f"{path} has no tenant {show(name)}")
        return _without(document, names[folded(name)])

    _edit(path, name, remove, is_added=False)


def _without(document: Any, name: str) -> str:
    """Returns the text without a tenant. tomlkit would also delete the comments that head the next one."""
    before, table = document.as_string(), document["tenants"][name]
    body = table.value.body if isinstance(table, Table) else []
    following = [item.as_string() for _, item in itertools.takewhile(lambda each: each[0] is None, reversed(body))]
    del document["tenants"][name]
    after: str = document.as_string()
    if not (comments := "".join(reversed(following))).strip():
        return after
    place = os.path.commonprefix([before, after]).rfind("\n") + 1  # noqa: RUF071  # These are no paths.
    return after[:place] + comments + after[place:]


def _edit(path: Path, name: str, change: Callable[[Any], str], *, is_added: bool) -> None:
    """Replaces the file whole, with the text that `change` makes of its document. Two editors take turns."""
    target = path.resolve()
    draft, folder = target.with_name(f".{target.name}.new"), os.open(target.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        text = "" if is_added and not target.exists() else _read(path)
        if is_added and not text.strip():
            text = f"version = {VERSION}\n"
        changed = _checked_change(path, text, name, change, is_added=is_added)
        with draft.open("w", encoding="utf-8", newline="\r\n" if "\r\n" in text else "\n") as file:
            file.write(changed)
            file.flush()
            os.fsync(file)
        if target.exists():
            shutil.copymode(target, draft)
            with contextlib.suppress(PermissionError):  # After sudo, the server's user must still be able to read it.
                os.chown(draft, target.stat().st_uid, target.stat().st_gid)
        draft.replace(target)
    finally:
        os.close(folder)


def _checked_change(path: Path, text: str, name: str, change: Callable[[Any], str], *, is_added: bool) -> str:
    """Returns the changed text, or raises unless it is valid and differs from the old in that one tenant alone."""
    before = _parse(path, text)
    with contextlib.suppress(TOMLKitError):
        changed = change(tomlkit.parse(text.replace("\r\n", "\n")))
        if len(changed.encode()) > _LARGEST:
            raise ArgumentError(f"{path} would be over the limit of {_LARGEST:,} bytes for a tenants file")
        with contextlib.suppress(ArgumentError):  # It would name a line of a text that the user never sees.
            after = _parse(path, changed)
            more, fewer = (after, before) if is_added else (before, after)
            if len(more) > len(fewer) and fewer == {it: more[it] for it in more if folded(it) != folded(name)}:
                return changed
    raise ArgumentError(
        f"{path} is valid, but this command cannot edit its style of TOML, and has left it as it was; "
        "write each tenant as a [tenants.NAME] table"
    )


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            contents = file.read(_LARGEST + 1)
        if len(contents) > _LARGEST:
            raise ArgumentError(f"{path} is over the limit of {_LARGEST:,} bytes for a tenants file")
        return contents.decode("utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"the tenants file {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ArgumentError(f"{path}, line {line}: this is not UTF-8, which TOML must be") from None


def _parse(path: Path, text: str) -> dict[str, TenantEntry]:
    def mistake(key: _Key, problem: str) -> ArgumentError:
        return ArgumentError(f"{path}, line {_line_of(key, text)}: {problem}")

    try:
        tables = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.fullmatch(r"(.*) \(at line (\d+), column \d+\)", str(error), re.DOTALL)
        problem, line = place.groups() if place else (error, len(text.splitlines()))
        raise ArgumentError(f"{path}, line {line}: {problem}") from None
    if type(version := tables.get("version")) is int and version != VERSION:
        raise mistake(["version"], f"the file has version {version}, and this aiogpu reads only version {VERSION}")
    try:
        tenants = _Document.model_validate(tables).tenants
    except ValidationError as error:
        raise mistake(*_explain(error)) from None
    names, hashes = dict[str, str](), dict[str, str]()
    for name, entry in tenants.items():
        if problem := _name_problem(name, names):
            raise mistake(["tenants", name], problem)
        if (other := hashes.setdefault(entry.token_sha256, name)) != name:
            raise mistake(["tenants", name, "token_sha256"], f"{name} has the same token as {other}")
        names[folded(name)] = name
    return {unicodedata.normalize("NFC", name): entry for name, entry in tenants.items()}


def _explain(error: ValidationError) -> tuple[_Key, str]:
    """Returns the key and the description of one mistake. An unknown key goes first, as it explains a missing one."""
    first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    key, name = first["loc"], show(first["loc"][-1])
    if first["type"] == "extra_forbidden":
        known = (TenantEntry if key[1:] else _Document).model_fields
        return key, f"unknown key {name}; the keys here are {', '.join(known)}"
    if first["type"] == "missing":
        return key[:-1], f"{name} is missing"
    return key, f"{name}: {'it must be a table' if first['type'] == 'model_type' else first['msg']}"


def _name_problem(name: str, taken: dict[str, str]) -> str:
    if not _NAME.fullmatch(unicodedata.normalize("NFC", name)):
        return f"a tenant's name is up to 64 letters, digits, '_' and, after the first, '.' and '-', got {show(name)}"
    if folded(name) == OPERATOR:
        return f"the name {OPERATOR} stands for the holder of AIOGPU_TOKEN"
    return f"there is already a tenant {taken[folded(name)]}" if folded(name) in taken else ""


def folded(name: str) -> str:
    """Returns what all spellings of a name have in common."""
    return unicodedata.normalize("NFC", name).casefold()


def _line_of(key: _Key, text: str) -> int:
    """Returns the line that defines a key. No TOML library keeps lines, so it finds the shortest start that has it."""
    lines = text.replace("\r\n", "\n").split("\n")

    def is_within(count: int) -> bool:
        try:
            found = tomllib.loads("\n".join(lines[:count]))
            for name in key:
                found = found[str(name)]
        except tomllib.TOMLDecodeError:  # It was cut inside a value of several lines, which no right file needs.
            return True
        except (KeyError, TypeError):
            return False
        return True

    return bisect.bisect_left(range(len(lines) + 1), True, lo=1, key=is_within)
