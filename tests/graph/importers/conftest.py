import onnx
import pytest

from trt_deform_export import rewrite


@pytest.fixture
def rewritten(tmp_path):
    """Rewrites a model to m.onnx, and gives the new model and the report."""

    def rewritten(model, **options):
        onnx.save(model, tmp_path / "theirs.onnx")
        report = rewrite(tmp_path / "theirs.onnx", tmp_path / "m.onnx", **options)
        return onnx.load(tmp_path / "m.onnx"), report

    return rewritten
