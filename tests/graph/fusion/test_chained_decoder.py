"""A decoder's chains through every command, against the graph that has none."""

from itertools import product
from unittest import mock

import numpy as np
import onnx
import pytest

from tests.graph.build import Net, error, ops, pinned_ops, run
from tests.graph.decoder import decoder, large_rows, write
from tests.graph.precision.test_device_fp16 import from_file
from tests.marks import slow
from trt_deform import build_engine
from trt_deform.formats import engine_file
from trt_deform.operators import nodes
from trt_deform.operators.chain_steps import Kind
from trt_deform.system import toolchain
from trt_deform_export import lower, quantize, rewrite
from trt_deform_export.graph.fusion.chains import fuse
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.pipeline import lower_model, prepare, run_model
from trt_deform_export.graph.validation.checking import is_fp16

from .test_chains import every_chain_pays, steps  # noqa: F401

BATCH = {0: "n"}


def assert_same(result, model, feeds, limit):
    for ours, theirs in zip(run_model(result, feeds).values(), run(lower_model(model), feeds)):
        # The order of the queries is the top-k's, which rounding may change.
        assert error(np.sort(ours, 1), np.sort(theirs, 1)) < limit


def assert_boxes_are_fp32(model):
    e = Editor(model)
    for node in e.find(nodes.ATTN):
        types = [e.inferred[tensor].dtype.name for tensor in node.inputs]
        assert types == ["float16", "int32", "float16", "float32"]
        assert node.inputs[3].inputs[0].op == nodes.CHAIN
    for node, program in zip(e.find(nodes.CHAIN), steps(model)):
        loads = [step for step in program if step.kind == Kind.INPUT]
        assert [e.inferred[t].dtype == "f4" for t in node.inputs[:-2]] == [s.fp32 for s in loads]
        assert all(step.fp32 for step in program if step.width == 4)


def unbiased(net, x, inputs, outputs, scale=1.0):
    return net.MatMul(x, net.random(inputs, outputs, scale=scale / inputs**0.5))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The Net, the model, and the file that `rewrite` makes of it."""
    net, model = decoder(layers=1, dynamic=BATCH)
    onnx.save(model, source := tmp_path_factory.mktemp("decoder") / "source.onnx")
    with mock.patch.object(fuse, "speedup", return_value=2):
        rewrite(source, path := source.with_name("m.onnx"), inputs=net.feeds)
    return net, model, path


@pytest.mark.parametrize(
    ("target", "fp16", "dynamic"),
    [("jetpack6", True, BATCH), slow("jetpack4", False, None), slow("jetpack5", True, None)],
)
def test_a_layer_takes_four_launches(target, fp16, dynamic):
    net, model = decoder(dynamic=dynamic)
    result = prepare(model, target, fp16, [net.feeds])
    assert_same(result, model, net.feeds, 5e-3 if fp16 else 1e-5)
    found = [node.op_type for node in result.graph.node]
    layer = [nodes.DENSE_ATTN, nodes.CHAIN, nodes.ATTN, nodes.CHAIN]
    assert found[found.index(nodes.DENSE_ATTN) - 1 :] == [nodes.CHAIN, *layer, *layer]
    assert is_fp16(result) == fp16
    if fp16:
        assert_boxes_are_fp32(result)


@pytest.mark.parametrize(("dynamic", "biases"), [(BATCH, 1), (BATCH, 0), slow(None, 1)])
def test_layers_that_no_chain_takes_are_merged(monkeypatch, dynamic, biases):
    monkeypatch.setattr(fuse, "speedup", lambda chain, rows: 0.9)
    if not biases:
        monkeypatch.setattr(Net, "linear", unbiased)
    net, model = decoder(dynamic=dynamic)
    assert_same(result := prepare(model, "jetpack5"), model, net.feeds, 1e-5)
    first, second = Editor(result).find(nodes.ATTN)
    assert first.inputs[0] is second.inputs[0] and nodes.CHAIN not in ops(result)
    assert (first.attrs["value_slice"], second.attrs["value_slice"]) == ([0, 64], [64, 64])
    assert first.attrs["packed"] and second.attrs["packed"]


def test_the_device_makes_it_fp16(stored):
    net, model, path = stored
    assert_boxes_are_fp32(half := from_file(path))
    assert_same(half, model, net.feeds, 5e-3)


@pytest.mark.parametrize("fp16", [False, slow(True)])
def test_rewriting_again_gives_the_same_chains(stored, tmp_path, fp16):
    first, second = tmp_path / "first.onnx", tmp_path / "second.onnx"
    rewrite(stored[2], first, fp16=fp16)
    if fp16:
        rewrite(first, second)
        assert_boxes_are_fp32(result := onnx.load(second))
        assert is_fp16(result)
        assert ops(result)[nodes.CHAIN] == ops(onnx.load(first))[nodes.CHAIN]
    ours, theirs = (
        [[(step.kind, step.width, step.fp32) for step in each] for each in steps(onnx.load(path))]
        for path in (first, stored[2])
    )
    assert ours == theirs


def test_lowering_keeps_the_pins(stored, tmp_path):
    net, model, path = stored
    lower(path, tmp_path / "m.onnx")
    result = onnx.load(tmp_path / "m.onnx")
    assert not any(node.domain for node in result.graph.node)
    assert_same(result, model, net.feeds, 1e-5)
    assert pinned_ops(result)["Log"] == 1 and "MatMul" not in pinned_ops(result)


@pytest.mark.slow
@pytest.mark.parametrize("fp16", [False, True])
def test_a_layer_that_is_named_runs_in_int8_between_chains(stored, tmp_path, fp16):
    net, model, path = stored
    layer = [node for node in model.graph.node if node.op_type == "MatMul"][-4]
    samples = [{name: net.random(*x.shape) for name, x in net.feeds.items()} for _ in range(8)]
    options = {"exclude": "Conv*", "max_drop": 99, "fp16": fp16, "progress": False}
    for name in (layer.name, layer.input[1]):
        report = quantize(path, tmp_path / "q.onnx", samples, include=name, **options)
        assert [each.split("/")[0] for each in report.quantized] == [layer.name]
    result = onnx.load(report.path)
    assert ops(result)["Gemm"] == 1 and ops(result)[nodes.CHAIN] == 5
    assert_same(result, model, net.feeds, 3e-2)


def test_values_beyond_fp16_stay_fp32_within_and_between_chains(tmp_path):
    net, model = large_rows()
    onnx.save(result := prepare(model, "jetpack5", inputs=[net.feeds]), tmp_path / "m.onnx")
    assert ops(result)[nodes.CHAIN] == 2 and "Gemm" not in ops(result)
    lower(tmp_path / "m.onnx", tmp_path / "lowered.onnx")
    for name in ("m.onnx", "lowered.onnx"):
        assert_same(from_file(tmp_path / name), model, net.feeds, 3e-3)
    assert_same(prepare(model, "jetpack5", True, [net.feeds]), model, net.feeds, 3e-3)


@pytest.mark.slow
def test_tensorrt_rtx_builds_each_form(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    if toolchain.import_tensorrt().__name__ != "tensorrt_rtx":
        pytest.skip("only TensorRT-RTX builds without a GPU")
    write(tmp_path)
    for path, fp16 in [
        (tmp_path / "chained.onnx", False),
        *product(tmp_path.glob("*.onnx"), [True]),
    ]:
        engine = build_engine(path, fp16=fp16, block_size="default", progress=False)
        plugins = {node.op_type for node in onnx.load(path).graph.node if node.domain}
        assert all(op.encode() in engine_file.read(engine)[0] for op in plugins), path
