"""Faults, interrupts and forks, each in a process of its own."""

import signal

import pytest
from scheduler_kit import child, finish


@pytest.mark.parametrize("kind", ["null", "assert"])
def test_after_a_fault_every_await_says_so_and_the_process_exits(kind):
    result = finish(child("fault", kind))
    assert result.returncode == 0, result.stderr
    outcomes = [line for line in result.stdout.splitlines() if line.startswith("> ")]
    assert len(outcomes) == 34
    assert [line for line in outcomes if ": DeviceFaultError: " not in line or "restart" not in line] == []
    assert "Traceback" not in result.stderr
    assert "never retrieved" not in result.stderr


@pytest.mark.parametrize("kind", ["kernel", "function", "host"])
@pytest.mark.parametrize("ending", ["unclosed", "interrupted"])
def test_work_under_way_does_not_hold_up_exit(kind, ending):
    process = child("linger", kind, ending)
    ready = process.stdout.readline()
    if ending == "interrupted":
        process.send_signal(signal.SIGINT)
    result = finish(process, deadline=15)
    assert ready == "ready\n", result.stderr
    assert result.returncode == (-signal.SIGINT if ending == "interrupted" else 0), result.stderr


def test_importing_makes_no_cuda_call_and_loads_no_web_package():
    result = finish(child("only_import"))
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_process_forked_after_import_can_run_jobs():
    result = finish(child("import_then_fork"))
    assert (result.returncode, result.stdout) == (0, "2.0\n2.0\n"), result.stderr


def test_a_process_forked_after_start_gets_a_clear_error():
    result = finish(child("start_then_fork"))
    assert result.returncode == 0, result.stderr
    *errors, parent = result.stdout.splitlines()
    assert [error.startswith("ClosedError") and "spawn" in error for error in errors] == [True] * 3, errors
    assert parent == "4.0"
