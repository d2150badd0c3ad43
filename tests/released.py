"""The files that earlier releases wrote, one folder for each, if they are at hand."""

import os
from pathlib import Path

import pytest

from tests.data import SHARED

_BESIDE = SHARED / "released"
FOLDER = Path(os.environ.get("TRT_DEFORM_RELEASED", _BESIDE))


def each(pattern):
    """Runs a test with each such file as `path`, and skips it if there is none."""
    paths = sorted(FOLDER.glob(f"*/{pattern}"))
    ids = [f"{path.parent.name}/{path.name}" for path in paths]
    absent = pytest.mark.skip(reason=f"needs {FOLDER}, or a folder in TRT_DEFORM_RELEASED")
    return pytest.mark.parametrize(
        "path", paths or [pytest.param(None, marks=absent)], ids=ids or None
    )
