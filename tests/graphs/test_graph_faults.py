"""Faults, dropping, Ctrl-C and exit, each in a process of its own."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@contextlib.contextmanager
def child(*arguments):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE.parent)]))
    command, environment = [sys.executable, "-u", HERE / "graph_programs.py", *arguments], {"PYTHONPATH": path}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=os.environ | environment, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def run(*arguments):
    with child(*arguments) as process:
        output, errors = process.communicate(timeout=90)
    assert process.returncode == 0, errors
    assert "Traceback" not in errors
    assert "never retrieved" not in errors
    return output


@pytest.mark.parametrize(
    ("arguments", "waiters"),
    [
        (("fault", "fused"), 13),
        (("fault", "while"), 13),
        (("fault_while_polling", "fused"), 1),
        (("fault_in_a_replay",), 2),
    ],
    ids=["fused", "while", "polling", "replay"],
)
def test_a_fault_reaches_every_waiter_and_the_process_exits(arguments, waiters):
    outcomes = [line for line in run(*arguments).splitlines() if line.startswith("> ")]
    assert len(outcomes) == waiters
    assert [line for line in outcomes if not line.endswith(": DeviceFaultError")] == []


def test_a_dropped_resident_stops_spinning(engine):
    assert run("drop", engine) == "True\n"


@pytest.mark.parametrize("ending", ["unclosed", "interrupted"])
def test_a_resident_does_not_hold_up_exit(engine, ending):
    with child("linger", engine, ending) as process:
        ready = process.stdout.readline()
        if ending == "interrupted":
            process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=15)
    assert ready == "ready\n", errors
    assert process.returncode == (-signal.SIGINT if ending == "interrupted" else 0), errors
    assert "Exception ignored" not in errors
