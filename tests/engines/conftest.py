import os
from pathlib import Path

import pytest

from tests.data import REPOSITORY

MODELS = Path(os.environ.get("TRT_DEFORM_TEST_MODELS", REPOSITORY / "build/models"))


@pytest.fixture
def exported():
    """A function from a model's name to its ONNX file, which another machine may have written."""

    def find(name):
        path = MODELS / f"{name}.onnx"
        if not path.exists():
            pytest.skip(f"needs {path}: run `make models` on a machine with PyTorch")
        return path

    return find
