"""Decoders whose layers are chains, in real engines, against what onnxruntime gave without."""

import pytest

from trt_deform import Engine, verify
from trt_deform.formats import examples
from trt_deform.operators import nodes

from .layer_types import TIMED
from .test_models import build

pytestmark = pytest.mark.gpu
#: A layer that only renames a tensor takes less, in microseconds.
IDLE = 1


def launches(onnx, path):
    """In order, each plugin's op, and the name of each other layer that takes time."""
    with Engine(path, cuda_graph=False) as engine:
        times = engine.profile(examples.load(onnx).cases[0].inputs)
        ops = {plan["layer"]: plan["op"] for plan in engine.plans}
        idle = {
            each["Name"] for each in engine.layers() if each["LayerType"] in ("NoOp", "Constant")
        }
    return [ops.get(n, n) for n, us in times.items() if n in ops or (n not in idle and us > IDLE)]


@pytest.mark.usefixtures("fp16_plugins")
@pytest.mark.parametrize(
    ("name", "fp16"), [("chained", False), ("chained", True), ("chained_fp16", True)]
)
def test_a_decoder_layer_is_four_launches(exported, name, fp16, tmp_path, record_property):
    path = build(exported(name), tmp_path / "m.engine", fp16, **(TIMED if fp16 else {}))
    assert verify(exported(name), path).passed
    found = launches(exported(name), path)
    record_property(f"launches of {name}, {fp16=}", len(found))
    layer = [nodes.DENSE_ATTN, nodes.CHAIN, nodes.ATTN, nodes.CHAIN]
    assert found[found.index(nodes.DENSE_ATTN) :] == layer * 2, found
    assert found.count(nodes.GATHER_ROWS) == 2
    if fp16:
        before = found[: found.index(nodes.FLATTEN_MAPS)]
        assert not any("Reformat" in each and "FlattenMaps" in each for each in before), found


@pytest.mark.parametrize("name", ["chained.int8", "sliced_values", "large_rows"])
def test_mixed_forms_pass_verify(exported, name, tmp_path):
    """An INT8 layer between chains; values as slices of one product; rows beyond FP16's range."""
    assert verify(exported(name), build(exported(name), tmp_path / "m.engine", True)).passed
