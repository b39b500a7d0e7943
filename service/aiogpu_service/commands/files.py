"""From the words of `aiogpu run` to the arguments of each job, and the .npy files behind them."""

import contextlib
import glob
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiogpu import ArgumentError
from aiogpu_service.commands.output import UsageError

SIZE = "size"

_LENGTHS = r"[0-9]{1,18}(?:[x,][0-9]{1,18})*"
_OUT = re.compile(
    rf"out:(?P<path>.+?)(?::(?P<shape>{_LENGTHS}))?(?::(?P<dtype>(?:b?float|u?int|complex)\d+|bool))?", re.S
)


class File(NamedTuple):
    """An array. It is read from `source`, or saved as `target`, or both."""

    source: Path | None
    target: Path | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None


Argument = File | int | float | str | None


def lengths(text: str) -> tuple[int, ...]:
    if not re.fullmatch(_LENGTHS, text):
        raise UsageError(f"{text!r} is no size, such as 1000 or 640x480")
    return tuple(map(int, re.split("[x,]", text)))


def plan(words: Sequence[str], kernel: Path) -> list[list[Argument]]:
    """The arguments of each job. Several folders or patterns are paired by the names of their files."""
    arguments = [_parse(word) for word in words]
    groups = {n: found for n, each in enumerate(arguments) if type(each) is File and (found := _expand(each.source))}
    jobs = [] if groups else [arguments]
    for name in sorted({name for group in groups.values() for name in group}):
        jobs.append(job := arguments.copy())
        for position, each in enumerate(arguments):
            if position in groups and name not in groups[position]:
                raise UsageError(f"{words[position]} has no {name}, which another input has")
            if type(each) is File:
                source = groups[position][name] if position in groups else each.source
                job[position] = each._replace(source=source, target=each.target and each.target / name)
    _check_targets([each for job in jobs for each in job if type(each) is File], kernel)
    return jobs


def _parse(word: str) -> Argument:
    if word in (SIZE, "null"):
        return SIZE if word == SIZE else None
    with contextlib.suppress(ValueError):
        return int(word, 0)
    with contextlib.suppress(ValueError):
        return float(word)
    if match := _OUT.fullmatch(word):
        return File(None, Path(match["path"]), lengths(match["shape"]) if match["shape"] else None, match["dtype"])
    if os.path.exists(word):
        return File(Path(word))
    if word.startswith("--"):
        raise UsageError(f"there is no option {word}")
    source, _, target = word.rpartition(":")
    return File(Path(source), Path(target)) if source and target else File(Path(word))


def _expand(source: Path | None) -> dict[str, Path]:
    """The files of a folder or a pattern, by name. Anything else has none."""
    if source is None or not (source.is_dir() or (not source.exists() and glob.has_magic(str(source)))):
        return {}
    if source.is_dir():
        found = [each for each in source.iterdir() if each.suffix.lower() == ".npy" and each.name[0] != "."]
    else:
        found = [*map(Path, glob.glob(str(source), recursive=True))]
    if not found:
        raise ArgumentError(f"{source} has no .npy files")
    if len(by_name := {each.name: each for each in found}) < len(found):
        raise UsageError(f"{source} has several files of the same name, whose outputs would collide")
    return by_name


def _identity(path: Path) -> object:
    """The same for every name and link of one file."""
    return (status.st_dev, status.st_ino) if path.exists() and (status := path.stat()) else os.path.realpath(path)


def _check_targets(files: list[File], kernel: Path) -> None:
    taken = dict.fromkeys(map(_identity, {kernel, *(each.source for each in files if each.source)}), "an input")
    for target in (each.target for each in files if each.target):
        if (identity := _identity(target)) in taken:
            raise UsageError(f"{target} would overwrite {taken[identity]}")
        if target.exists() and not target.is_file():
            raise UsageError(f"{target} exists, and is not a plain file")
        taken[identity] = "another output"


def load(path: Path, wanted: np.dtype[Any] | None) -> NDArray[Any]:
    """It is mapped first, since `np.load` would allocate whatever the header claims."""
    try:
        mapped = np.lib.format.open_memmap(path, "r")
    except OSError:
        raise
    except Exception as error:  # NumPy evaluates the header as a Python literal.
        causes = {
            "Python objects": "it holds pickled objects",
            "mmap length": "it is cut short",
            "EOF": "it is cut short",
        }
        cause = next((cause for words, cause in causes.items() if words in str(error)), "np.save did not write it")
        raise ArgumentError(f"{path} cannot be read as a .npy file: {cause}") from None
    array = np.array(mapped, mapped.dtype.newbyteorder("="), order="C")
    # np.save keeps only the size of a type that is not NumPy's own, such as bfloat16.
    return array.view(wanted) if wanted is not None and array.dtype == np.dtype(wanted.str) else array


def save(arrays: dict[Path, NDArray[Any]]) -> None:
    """Each file appears whole, and none before all are written."""
    drafts: dict[Path, Path] = {}
    try:
        for path, array in arrays.items():
            target = Path(os.path.realpath(path))
            drafts[target] = draft = target.with_name(f".aiogpu-{secrets.token_hex(8)}")
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                with draft.open("xb") as file:
                    np.save(file, array, allow_pickle=False)
            except OSError as error:
                raise ArgumentError(f"{path} cannot be written: {error.strerror or error}") from None
        for target, draft in drafts.items():
            draft.replace(target)
    finally:
        for draft in filter(os.path.exists, drafts.values()):
            draft.unlink()
