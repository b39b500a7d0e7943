"""The examples of flows. Each checks itself against NumPy or SciPy."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


def test_vectors(run):
    assert "equal to NumPy's" in run("vectors")


@pytest.mark.parametrize("name", ["conjugate_gradients", "pagerank"])
def test_a_sparse_solver(run, name):
    pytest.importorskip("scipy")
    assert "equal to SciPy's" in run(name)


def test_heat(run):
    images = pytest.importorskip("PIL.Image")
    assert "'0->1'" in run("heat", "--steps", "10")
    with images.open("heat.png") as image:
        before, after = np.hsplit(np.asarray(image.convert("L")), 2)
    assert len(np.unique(before)) == 2
    assert len(np.unique(after)) > 50


def test_cholesky(run):
    pytest.importorskip("scipy")
    assert "10 tasks" in run("cholesky", "--size", "300", "--dot", "tasks.dot")
    assert Path("tasks.dot").read_text().count('label="trsm"') == 3
