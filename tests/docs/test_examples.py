"""The README's first screen and the tutorial are run as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data import REPOSITORY
from tests.export.models.test_interface import FRAMEWORK

from .pages import Page

_NUMBER = r"\d+(?:\.\d+)?(?:e-\d+)?"
#: The tests' own environment has done this.
_SETUP = re.compile(r"^(python3 -m venv|pip install) .*", re.MULTILINE)


def run(language, code, folder):
    command = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}[language]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [*command, _SETUP.sub("", code)],
        cwd=folder,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{code}\n{done.stdout}{done.stderr}"
    return done.stdout


def is_printed(line, output):
    """Whether a line of the output has the same words, and numbers that differ only by rounding."""

    def parts(text):
        numbers = [float(number) for number in re.findall(_NUMBER, text)]
        return re.sub(_NUMBER, " # ", text).split(), numbers

    words, numbers = parts(line)
    return any(
        found == words and np.allclose(values, numbers, rtol=0.015, atol=1e-5)
        for found, values in map(parts, output.splitlines())
    )


def follow(page, folder):
    """Runs the page's blocks in turn. A text block shows lines that the one before it prints."""
    for name in ("benchmarks", "docs"):
        (folder / name).symlink_to(REPOSITORY / name)
    output = ""
    for language, text in page.blocks:
        if language == "text":
            for line in text.splitlines():
                assert is_printed(line, output), f"{line!r} is not printed:\n{output}"
        else:
            output = run(language, text, folder)


def drawn_on(path):
    """Which pixels of the sample picture were drawn over."""
    with Image.open(path) as drawn, Image.open(REPOSITORY / "docs/sample/blood.jpg") as picture:
        return np.abs(np.asarray(drawn, int) - np.asarray(picture, int)).max(2) > 40


@pytest.mark.parametrize("name", ["README.md", "docs/tutorial.md"])
def test_the_commands_draw_the_boxes_that_the_page_shows(name, tmp_path):
    pytest.importorskip("transformers")
    follow(Page.named(name).before("On a GPU"), tmp_path)
    drawn, shown = drawn_on(tmp_path / "build/boxes.jpg"), drawn_on(REPOSITORY / "docs/boxes.jpg")
    # The labels' font may differ, but boxes in other places would share almost no pixel.
    assert (drawn & shown).sum() > 0.5 * (drawn | shown).sum() > 0


def test_the_readme_gives_the_test_command_that_ci_runs():
    command = (REPOSITORY / ".ci/run").read_text().splitlines()[-1]
    assert command in Page.named("README.md").before("On a GPU").shell


def test_the_new_framework_is_the_one_that_is_tested():
    ((_, code),) = Page.named("docs/architecture.md").section("Adding a framework").blocks
    assert code.strip() == FRAMEWORK.strip()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```sh\ntrt-deform run my-rtdetr.onnx docs/sample/blood.jpg\ntrue\n```", "my-rtdetr.onnx"),
        ("```sh\necho WBC 0.91\n```\n```text\nWBC 0.71\n```", "is not printed"),
        ("```python\nprint('WBC 0.91')\n```\n```text\nRBC 0.91\n```", "is not printed"),
    ],
)
def test_a_wrong_page_is_caught(text, message, tmp_path):
    with pytest.raises(AssertionError, match=message):
        follow(Page(REPOSITORY / "docs/wrong.md", text), tmp_path)
