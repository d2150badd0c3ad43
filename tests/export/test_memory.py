import pytest

from benchmarks import memory
from tests.marks import slow


@pytest.mark.parametrize(("kind", "fp16"), [("deformable", False), slow("linear", True)])
def test_export_needs_at_most_four_times_the_weights(tmp_path, kind, fp16):
    ratio = memory.in_child(memory.export_ratio, kind, 128, tmp_path / "m.onnx", True, fp16)
    assert 1 < ratio <= memory.LIMIT
