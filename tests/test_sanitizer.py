"""compute-sanitizer finds nothing in the kernels that aiogpu generates."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = [sys.executable, Path(__file__).with_name("sanitized_program.py")]
SANITIZER = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
FOUND_ERRORS = 86
COMMON = ["--error-exitcode", str(FOUND_ERRORS), "--print-limit", "5", "--show-backtrace", "device", "--nvtx", "no"]
OPTIONS = {
    # Some driver calls are meant to be refused, such as the one that finds a kernel's last parameter.
    "memcheck": ["--report-api-errors", "no", "--padding", "1024", "--destroy-on-device-error", "kernel"],
    "racecheck": [],
}

needs_the_tool = pytest.mark.skipif(SANITIZER is None, reason="compute-sanitizer is not installed")


def run(*command):
    """Its exit status and output. The tool starts processes of its own, which must end with it."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=100)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output, _ = process.communicate()
    print(output)
    return process.returncode, output


def sanitize(tool, *parts):
    return run(SANITIZER, "--tool", tool, *COMMON, *OPTIONS[tool], *PROGRAM, *parts)


@pytest.mark.host_only
def test_the_program_is_right_without_a_tool():
    assert run(*PROGRAM)[0] == 0


@pytest.mark.gpu_only
@needs_the_tool
@pytest.mark.parametrize("tool", OPTIONS)
def test_generated_kernels_are_clean(tool):
    status, output = sanitize(tool)
    # A warning, such as that a kernel could not be checked, leaves the status at 0.
    remarks = [line for line in re.findall(r"^=+ (.+)", output, re.MULTILINE) if line != "COMPUTE-SANITIZER"]
    assert status == 0
    assert len(remarks) == 1
    assert "SUMMARY: 0 " in remarks[0]


@pytest.mark.gpu_only
@needs_the_tool
@pytest.mark.parametrize(
    ("tool", "part", "report"),
    [("memcheck", "overrun", "Invalid __global__ read of size 4"), ("racecheck", "race", "Race reported between")],
)
def test_a_wrong_kernel_is_reported(tool, part, report):
    status, output = sanitize(tool, part)
    assert status != 0
    assert report in output
    # Racecheck reports nothing inside a WHILE node. The kernels that we put only there have no shared memory.
    places = {"job", "loop"} if tool == "memcheck" else {"job"}
    assert places <= set(re.findall(r"^=.*wrong_in_a_(job|loop)", output, re.MULTILINE))
