"""The core's tests that are marked `client`, with a client in the place of the scheduler.

Mark a test unless it needs what only a scheduler in this process has: mapped memory, streams, settings, or the
caller's own functions. Each module's share becomes a class here, as `TestFlowTasks` for test_flow_tasks.py.
"""

import contextlib
import importlib
import sys
from pathlib import Path

import pytest

FOLDERS = [Path(__file__).parents[1] / name for name in ("scheduler", "graphs", "flows")]
sys.path += map(str, FOLDERS)


def share_of(module):
    """Its marked tests with its fixtures, as the members of a class. Empty if none is marked."""
    tests, fixtures = {}, {}
    for name, member in vars(module).items():
        if name.startswith("test_") and any(mark.name == "client" for mark in getattr(member, "pytestmark", ())):
            tests[name] = staticmethod(member)
        elif fixture := getattr(member, "_fixture_function_marker", None):
            fixtures[name] = fixture(staticmethod(member.__wrapped__))
    return tests and tests | fixtures


def shares():
    for path in (path for folder in FOLDERS for path in sorted(folder.glob("test_*.py"))):
        with contextlib.suppress(pytest.skip.Exception):  # A module that skips itself must not skip the others.
            if members := share_of(importlib.import_module(path.stem)):
                name = path.stem.title().replace("_", "")
                yield name, type(name, (), members)


globals().update(shares())
