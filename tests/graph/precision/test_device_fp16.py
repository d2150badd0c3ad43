"""The FP16 graph that the device makes of an FP32 file, against onnx's checker and the exporter."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tests import released
from tests.graph import attention, quantized
from tests.graph.build import Net, error, input_types, run
from tests.graph.steps import fold_constants, with_pins
from trt_deform import BuildError
from trt_deform.building import precision
from trt_deform.comparison.compare import compare_case, tolerance_for
from trt_deform.formats import examples, onnx_file
from trt_deform.operators import nodes
from trt_deform_export import quantize
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.pipeline import run_model, to_fp16

from .test_float_conversion import (
    additive_mask,
    in_true_fp16,
    inverse_sigmoid,
    l2_norm,
    rms_norm,
    start,
)


def from_file(path):
    data, outline = precision.in_fp16(path)
    assert outline.fp16 or outline.int8
    model, source = onnx.load_model_from_string(data), onnx.load(path)
    onnx.load_external_data_for_model(model, str(path.parent))
    assert (model.graph.input, model.graph.output) == (source.graph.input, source.graph.output)
    assert model.metadata_props == source.metadata_props
    onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    return model


@pytest.fixture
def converted(tmp_path):
    def convert(model, **options):
        onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), tmp_path / "m", **options)
        return from_file(tmp_path / "m")

    return convert


def operand_types(model, ops):
    """The type of each such node's first input, as the exporter's own analysis finds it."""
    editor = Editor(model)
    return {node.name: editor.inferred[node.inputs[0]].dtype.name for node in editor.find(*ops)}


@pytest.mark.parametrize("part", [rms_norm, l2_norm, additive_mask, inverse_sigmoid])
def test_pinned_nodes_stay_fp32_between_fp16_layers(converted, part):
    net, x = start(scale=1000)
    model = net.model(net.Relu(net.linear(part(net, x), 8, 8)))
    half = converted(with_pins(model))
    assert 1e-5 < error(in_true_fp16(half, net.feeds), run(model, net.feeds)[0]) < 5e-3
    assert set(operand_types(half, ["MatMul", "Relu"]).values()) == {"float16"}
    assert (
        sum(t.data_type == t.FLOAT and list(t.dims) == [8, 8] for t in half.graph.initializer) == 0
    )


def test_without_its_pins_a_norm_overflows(converted):
    net, x = start(scale=1000)
    model = onnx.shape_inference.infer_shapes(net.model(net.linear(rms_norm(net, x), 8, 8)))
    with np.errstate(all="ignore"):
        assert not error(in_true_fp16(converted(model), net.feeds), run(model, net.feeds)[0]) < 0.1


def test_attention_gets_fp16_values_and_fp32_coordinates(converted):
    net = Net()
    model = with_pins(fold_constants(attention.layer(net, attention.plugin, boxes=0.5)))
    half = converted(model)
    assert input_types(half, nodes.ATTN) == ["float16", "int32", "float32", "float16"]
    assert error(*(run_model(m, net.feeds)["y"] for m in (half, model))) < 5e-3


@pytest.mark.parametrize("external", [False, True])
def test_a_convolution_keeps_its_bias_and_an_output_that_is_read_again_its_type(
    converted, external
):
    net = Net()
    x = net.input("x", net.random(1, 4, 6, 7))
    inputs = x, net.conv(x, 4, 18), net.Identity(net.random(5, 3, 3, 4)), net.random(5)
    model = net.model(net.plugin(nodes.CONV, *inputs, padding=[1] * 4))
    model.graph.node.append(helper.make_node("Relu", ["y"], ["y/fp16"]))
    model.graph.output.append(helper.make_tensor_value_info("y/fp16", 1, None))
    half = converted(model, save_as_external_data=external, size_threshold=0)
    assert input_types(half, nodes.CONV) == ["float16", "float16", "float16", "float32"]
    expected, actual = run_model(model, net.feeds), run_model(half, net.feeds)
    for name in ("y", "y/fp16"):
        assert actual[name].dtype == np.float32 and error(actual[name], expected[name]) < 5e-3


def large_size(net, x):
    size = net.Cast(net.size(net.input("long", net.random(4099)), 0), to=1)
    return net.Pad(x, net.Concat([0] * 4, net.Cast(net.Sub(size, 4096.0), to=7), [0], axis=0))


def large_factor(net, x):
    return net.Div(net.Relu(net.Mul(x, 1e6)), 2e6)


def constant_nodes(net, x):
    ones = net.ConstantOfShape(net.Shape(x), value=helper.make_tensor("", 1, [1], [1]))
    half = net.Constant(value=helper.make_tensor("", 1, [], [0.5]))
    return net.Where(net.Less(x, half), ones, net.Pow(net.Pow(x, np.int64(2)), half))


def unlisted_op(net, x):
    unknown = net.MeanVarianceNormalization(net.Celu(x), axes=[2])
    return net.Add(*net.Split(net.Concat(unknown, x, axis=0), outputs=2))


def branches(net, x):
    def branch(op):
        result = helper.make_tensor_value_info(op, 1, None)
        return helper.make_graph([helper.make_node(op, [x], [op])], op, [], [result])

    return net.If(np.array(True), then_branch=branch("Neg"), else_branch=branch("Abs"))


@pytest.mark.parametrize(
    "part", [additive_mask, large_size, large_factor, constant_nodes, unlisted_op, branches]
)
def test_a_file_with_no_pins(converted, part):
    net, x = start()
    model = onnx.shape_inference.infer_shapes(net.model(net.linear(part(net, x), 8, 8)))
    half = converted(model)
    assert set(operand_types(half, ["MatMul"]).values()) == {"float16"}
    assert error(run_model(half, net.feeds)["y"], run(model, net.feeds)[0]) < 5e-3


def test_layers_that_would_all_stay_fp32_are_refused(converted):
    net = Net()
    x = net.input("x", net.random(4, 4))
    result = helper.make_tensor_value_info("product", 1, None)
    body = helper.make_graph([helper.make_node("MatMul", [x, x], ["product"])], "b", [], [result])
    with pytest.raises(BuildError, match="inside an If or a Loop"):
        converted(net.model(net.If(np.array(True), then_branch=body, else_branch=body)))


@pytest.mark.parametrize(
    ("model", "shape"), [(quantized.network, quantized.SHAPE), (quantized.encoder, (1, 256, 64))]
)
def test_int8_layers_keep_their_pairs_and_the_rest_is_as_the_exporter_has_it(
    tmp_path, model, shape
):
    onnx.save(model(), tmp_path / "m.onnx")
    inputs, path = quantized.inputs(4, shape=shape), tmp_path / "int8.onnx"
    quantize(tmp_path / "m.onnx", path, inputs, linear=True, max_drop=None)
    source, half = onnx.load(path), from_file(path)
    assert quantized.pairs(half).keys() == quantized.pairs(source).keys()
    ops = ["Conv", "MatMul", "Relu", "QuantizeLinear", *nodes.SPECS]
    assert operand_types(half, ops) == operand_types(to_fp16(source), ops)
    outputs = [run_model(each, {"x": inputs[:1]})["y"] for each in (half, source)]
    assert error(*outputs) < 2e-2


@released.each("*.onnx")
def test_released_files_match_their_examples_in_fp16(path):
    model = onnx.load(path) if onnx_file.read(path).fp16 else from_file(path)
    saved = examples.load(path)
    case, limit = saved.cases[0], tolerance_for(saved, True)
    results = compare_case(run_model(model, case.inputs), case, limit)
    assert results and all(result.passed for result in results), list(map(str, results))
