"""Released files in real engines."""

import json
import shutil

import pytest

from trt_deform import BuildError, verify
from trt_deform.formats import onnx_file
from trt_deform.library import backend
from trt_deform.system import driver, toolchain

from ..released import each

pytestmark = pytest.mark.gpu


def copied(path, folder):
    """With the files beside it, in a folder that can be written to."""
    for file in path.parent.glob(f"{path.stem}.*"):
        shutil.copyfile(file, folder / file.name)
    return folder / path.name


def assert_verified(report):
    assert report.passed and report.cases and not report.skipped


@each("*.onnx")
def test_a_released_model_builds_and_passes_verify(path, tmp_path):
    trt = backend.tensorrt()
    too_old = not backend.is_rtx(trt) and toolchain.numbers(trt.__version__) < (8, 6)
    if too_old and any(node.op == "LayerNormalization" for node in onnx_file.read(path).nodes):
        # It was exported for jetpack6, and so never built here.
        with pytest.raises(BuildError, match="LayerNormalization"):
            verify(copied(path, tmp_path))
    else:
        assert_verified(verify(copied(path, tmp_path)))


@each("*.engine")
def test_a_released_engine_loads_and_passes_verify(path, tmp_path):
    record = json.loads(path.with_suffix(".engine.json").read_text())
    if (record["tensorrt"], record["arch"]) != (backend.version(), driver.device().arch):
        pytest.skip(f"this plan needs {record['tensorrt']} and sm_{record['arch']}")
    engine = copied(path, tmp_path)
    assert_verified(verify(tmp_path / record["onnx"], engine))
