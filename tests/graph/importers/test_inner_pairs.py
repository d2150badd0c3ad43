"""Attention with Q/DQ pairs inside it, as onnxruntime's quantizer leaves it."""

import numpy as np
import onnx
import pytest

from tests.graph import attention, gathers
from tests.graph.build import Net, error, ops, run
from trt_deform.formats import examples
from trt_deform.operators import nodes
from trt_deform_export.graph import rewrite
from trt_deform_export.graph.pipeline import run_model


class Quantizing(Net):
    """Puts a pair after each node of these kinds. With `inside`, also from a sample to the sum."""

    def __init__(self, kinds, inside=True):
        super().__init__()
        self.kinds, self.inside, self.samples = kinds.split(), inside, {}

    def op(self, op, *inputs, **attributes):
        result = super().op(op, *inputs, **attributes)
        names = [name for name in inputs if isinstance(name, str)]
        sampled = op in ("GridSample", "GatherND") or any(self.samples.get(name) for name in names)
        self.samples[str(result)] = sampled = sampled and op != "ReduceSum"
        if op in self.kinds and (self.inside if sampled else op != "Concat" and op != "Mul"):
            steps = np.float32(0.5 if sampled else 0.05), np.int8(0)
            result = super().op("QuantizeLinear", result, *steps)
            result = super().op("DequantizeLinear", result, *steps)
            self.samples[result] = sampled
        return result


KINDS = "GridSample Concat Mul ReduceSum MatMul"


def rewritten(tmp_path, net, **options):
    onnx.save(attention.layer(net, attention.grid_samples(**options)), tmp_path / "theirs.onnx")
    report = rewrite(tmp_path / "theirs.onnx", tmp_path / "m.onnx", inputs=net.feeds)
    return onnx.load(tmp_path / "m.onnx"), report


def test_only_the_pairs_inside_are_dropped(tmp_path):
    model, report = rewritten(tmp_path, net := Quantizing(KINDS))
    assert ops(model)[nodes.ATTN] == 1 and "GridSample" not in ops(model)
    assert "4 Q/DQ pairs" in str(report)
    outer = attention.layer(Quantizing(KINDS, inside=False), attention.grid_samples())
    (expected,), (coarse,) = (
        run(m, net.feeds) for m in (outer, onnx.load(tmp_path / "theirs.onnx"))
    )
    assert error(run_model(model, net.feeds)["y"], expected) < 1e-5 < 0.2 < error(coarse, expected)
    assert error(examples.load(tmp_path / "m.onnx").cases[0].outputs["y"], expected) < 1e-5


def test_a_sum_for_each_level(tmp_path):
    model, _ = rewritten(tmp_path, Quantizing(KINDS), per_level=True)
    assert ops(model)[nodes.ATTN] == 1 and "GridSample" not in ops(model)


def test_gathered_samples(tmp_path):
    net = Quantizing(f"{KINDS} GatherND Sum")
    model = attention.layer(net, gathers.core, points=(2, 3))
    report = gathers.rewritten(model, path := tmp_path / "m.onnx", inputs=net.feeds)
    assert report.dropped and ops(onnx.load(path))[nodes.ATTN] == 1


@pytest.mark.parametrize("options", [{"align_corners": 1}, {"reverse": True}])
def test_attention_that_is_left_keeps_its_pairs(tmp_path, options):
    model, report = rewritten(tmp_path, net := Quantizing(KINDS), **options)
    assert report.left and not report.dropped
    (expected,) = run(onnx.load(tmp_path / "theirs.onnx"), net.feeds)
    assert error(run_model(model, net.feeds)["y"], expected) < 1e-5
