"""The oldest torch that exports, and the refusal of older ones."""

import re
import subprocess
import sys

import pytest

from tests.data import REPOSITORY
from tools import installers
from trt_deform_export.ops import OLDEST_TORCH

WITH_AN_OLD_TORCH = """
import sys, torch
torch.__version__ = "2.6.0+cu124"
from trt_deform.cli import main
sys.exit(main(["export", "model.py:load", "--shapes", "1x3x8x8", "-o", sys.argv[1]]))
"""


def run(python, *arguments):
    return subprocess.run([python, *arguments], cwd=REPOSITORY, capture_output=True, text=True)


def test_an_older_torch_is_refused_with_the_version_that_pip_asks_for(tmp_path):
    done = run(sys.executable, "-c", WITH_AN_OLD_TORCH, tmp_path / "m.onnx")
    assert done.returncode and "Traceback" not in done.stderr
    assert f"needs torch {OLDEST_TORCH} or later, and this is 2.6.0" in done.stderr
    assert re.search(rf'"torch>={OLDEST_TORCH},<', (REPOSITORY / "pyproject.toml").read_text())


@pytest.mark.slow
def test_the_oldest_torch_exports():
    packages = "python=3.11", f"pytorch={OLDEST_TORCH}.*=cpu*", "torchvision=*=cpu*", "pip"
    try:
        python = installers.conda(f"torch-{OLDEST_TORCH}", *packages) / "bin/python"
    except installers.MissingToolError as error:
        pytest.skip(str(error))
    installers.run(python, "-m", "pip", "install", "-e", f"{REPOSITORY}[export]", "pytest")
    tracing = "export", "baked_values", "declared_sizes", "view_writes"
    tests = "test_functional.py", *(f"tracing/test_{name}.py" for name in tracing)
    done = run(python, "-m", "pytest", "-q", *(f"tests/export/{name}" for name in tests))
    assert done.returncode == 0, done.stdout[-4000:]
