"""The example that scripts/demo runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import DEVICE

Image = pytest.importorskip("PIL.Image")

EXAMPLE = Path(__file__).parents[1] / "examples" / "filter_images.py"


def demo(directory, *arguments):
    command = [sys.executable, "-W", "error", EXAMPLE, *arguments]
    environment = {**os.environ, "AIOGPU_DEVICES": f"{DEVICE},{DEVICE}"}
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def test_generated_pictures_are_spread_over_streams_and_devices(tmp_path):
    result = demo(tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Filtered 20 " in result.stdout
    assert "40 in flight" in result.stdout
    jobs = [int(count) for count in re.findall(r"compute stream \d +(\d+) jobs", result.stdout)]
    assert (len(jobs), sum(jobs)) == (8, 40)
    assert any(jobs[:4])
    assert any(jobs[4:])
    assert pixels(tmp_path / "demo-output" / "contact-sheet.png").std() > 30


def test_a_folder_as_people_have_them(tmp_path):
    folder = tmp_path / "my photos"
    (folder / "album").mkdir(parents=True)
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(810, 900, 3), dtype="uint8"))
    sideways = Image.Exif()
    sideways[0x0112] = 6
    noise.save(folder / "TURNED.JPG", exif=sideways)
    noise.resize((700, 1)).convert("P").save(folder / "línea.gif")
    noise.resize((1, 1)).convert("CMYK").save(folder / "dot.tiff")
    Image.new("L", (9, 7), 100).save(folder / "grey.png")
    Image.new("I;16", (9, 7), 100 << 8).save(folder / "deep.png")
    Image.new("RGBA", (9, 7)).save(folder / "clear.png")
    (folder / "notes.txt").write_text("not a picture")
    (folder / "cut.jpg").write_bytes((folder / "TURNED.JPG").read_bytes()[:5000])

    result = demo(tmp_path, "my photos", "--output", "results")
    assert result.returncode == 0, result.stderr
    assert re.findall(r"Skipped (.*?):", result.stderr) == ["album", "cut.jpg", "notes.txt"]
    filtered = {path.stem: pixels(path) for path in (tmp_path / "results" / "filtered").iterdir()}
    assert len(filtered) == 6
    assert filtered["TURNED.JPG"].shape == (900, 810, 3)
    for name, shade in {"grey.png": 100, "deep.png": 100, "clear.png": 255}.items():
        assert (filtered[name] == shade // 5).all(), name


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("missing", "missing does not exist"),
        ("empty", "there are no images in empty"),
        ("file", "file is not a folder"),
        ("demo-output/filtered", "choose another --output"),
    ],
)
def test_a_bad_folder_is_one_line_of_error(tmp_path, folder, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    (tmp_path / "demo-output" / "filtered").mkdir(parents=True)
    result = demo(tmp_path, folder)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert message in line
