"""Runs the Python examples of the README and of each page under docs/.

The blocks of a page run in order, share their names, and may use `await` at the top level. A word after the language
sets a block apart: "```python gpu" runs only on a GPU, and "```python fragment" never runs. Both must still parse.
A "```python file" is saved and run by tests/tools/test_recipes.py.
"""

import ast
import asyncio
import inspect
import re
import textwrap
from pathlib import Path

import pytest

from support import ON_GPU

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^ *```(?:python|py)\b(?P<mark>[^\n]*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)
RUNS = {"": True, "gpu": ON_GPU, "fragment": False, "file": False}


def examples(page):
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start("code"))  # so that a traceback shows the page's own lines
        yield block["mark"].strip(), padding + textwrap.dedent(block["code"])


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        for mark, source in examples(page):
            assert mark in RUNS, f"a block of {page.name} has the unknown mark {mark!r}"
            code = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if "import tritonclient" in source:
                pytest.importorskip("tritonclient.http")
            if RUNS[mark] and "from numba import" in source:
                pytest.importorskip("numba.cuda")  # This also hides the warnings of its first import.
            if RUNS[mark] and inspect.iscoroutine(outcome := eval(code, names)):
                runner.run(outcome)
