"""Which layers of an FP16 build are pinned to FP32."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.device import onnx_writer
from tests.device.models import relative_error
from tests.device.onnx_writer import node
from trt_deform import Engine, build_engine
from trt_deform.building import precision
from trt_deform.formats import onnx_file
from trt_deform.formats.onnx_file import Node, Outline

FLAGS = SimpleNamespace(FP16="fp16", INT8="int8", PREFER_PRECISION_CONSTRAINTS="prefer")
TRT = SimpleNamespace(float32="float32", float16="float16", int8="int8", BuilderFlag=FLAGS)


class Layer:
    def __init__(self, name, kind, inputs, output, dtype="float32", is_shape_tensor=False):
        self.name, self.type = name, SimpleNamespace(name=kind)
        self.output = SimpleNamespace(name=output, dtype=dtype, is_shape_tensor=is_shape_tensor)
        self.num_inputs, self.num_outputs = len(inputs), 1
        self.get_input = [layer and layer.output for layer in inputs].__getitem__
        self.get_output = [self.output].__getitem__
        self.precision = self.output_type = None

    def set_output_type(self, index, dtype):
        self.output_type = dtype

    def output_type_is_set(self, index):
        return self.output_type is not None

    def reset_output_type(self, index):
        self.output_type = None

    def reset_precision(self):
        self.precision = None


def test_where_myelin_fails_reshapes_lose_their_pins_then_constants_and_nothing_else():
    layers = [Layer(kind, kind, [], kind) for kind in ("CONSTANT", "SHUFFLE", "ELEMENTWISE")]
    network = SimpleNamespace(num_layers=len(layers), get_layer=layers.__getitem__)
    trt = SimpleNamespace(LayerType=SimpleNamespace(**{each.name: each.type for each in layers}))
    for layer in layers:
        layer.precision = layer.output_type = "float32"
    assert not precision.loosen_pins(trt, network, ["out of memory"])
    errors = ["10: Could not find any implementation for node {ForeignNode[a...b]}."]
    for left in (["CONSTANT", "ELEMENTWISE"], ["ELEMENTWISE"]):
        assert precision.loosen_pins(trt, network, errors)
        assert [each.name for each in layers if each.precision or each.output_type] == left
    assert not precision.loosen_pins(trt, network, errors)


def test_marked_layers_and_their_helpers_are_pinned_and_nothing_else():
    layers = []

    def add(*arguments, **options):
        layers.append(Layer(*arguments, **options))
        return layers[-1]

    product = add("linear", "MATRIX_MULTIPLY", [], "t0")
    linear = add("tail of linear", "SHUFFLE", [product], "offsets")
    shape = add("fp32/shape", "SHAPE", [linear], "shape", "int32", True)
    add("fp32/scales", "IDENTITY", [shape], "scales", is_shape_tensor=True)
    cast = add("fp32/cast", "IDENTITY", [shape], "size")
    spread = add("broadcast", "SHUFFLE", [add("anchors", "CONSTANT", [], "t1"), None], "t2")
    total = add("fp32/add", "ELEMENTWISE", [linear, spread, cast], "t3")
    locations = add("tail of add", "SHUFFLE", [total, shape], "locations")
    add("fp32/greater", "ELEMENTWISE", [locations], "inside", "bool")
    add("fp32/attention", "PLUGIN_V2", [locations], "y")
    graph = Outline(
        [
            Node("linear", "Gemm", ("offsets",)),
            Node("fp32/add", "Add", ("locations",)),
            Node("fp32/attention", "TrtDeformAttn", ("y",)),
        ]
    )
    network = SimpleNamespace(num_layers=len(layers), get_layer=layers.__getitem__)
    assert precision.pin_fp32(TRT, network, graph) == 6
    computing = ["anchors", "broadcast", "fp32/add", "tail of add", "fp32/attention"]
    assert [layer.name for layer in layers if layer.precision] == computing
    assert [layer.name for layer in layers if layer.output_type] == ["fp32/cast", *computing]


def test_inside_an_if_all_but_the_layers_are_pinned():
    layers = [Layer("conv", "CONVOLUTION", [], "t0")]
    layers.append(Layer("scale", "ELEMENTWISE", layers[-1:], "t1"))
    layers.append(Layer("outside", "ACTIVATION", layers[-1:], "y"))
    inner = [Node("conv", "Conv", ("t0",), nested=True), Node("scale", "Mul", ("t1",), nested=True)]
    network = SimpleNamespace(num_layers=len(layers), get_layer=layers.__getitem__)
    precision.pin_fp32(TRT, network, Outline([*inner, Node("outside", "Relu", ("y",))]))
    assert [layer.name for layer in layers if layer.precision] == ["scale"]


def read(tmp_path, graph, constants):
    x = np.ones((2, 2), np.float32)
    (tmp_path / "m.onnx").write_bytes(onnx_writer.model(graph, {"x": x}, {"y": x}, constants))
    return onnx_file.read(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("cast_to", "asked", "flags", "pinned"),
    [
        ("float32", False, [], []),
        ("float32", True, ["fp16"], []),
        ("float16", False, ["fp16", "prefer"], ["back_node", "y_node"]),
        ("float16", True, ["fp16"], []),
    ],
)
def test_one_fp16_cast_sets_the_flag_and_pins_the_rest(tmp_path, cast_to, asked, flags, pinned):
    steps = [
        node("Cast", ["x"], ["narrow"], to=onnx_writer.TYPES[cast_to]),
        node("Cast", ["narrow"], ["back"], to=onnx_writer.TYPES["float32"]),
        node("MatMul", ["back", "weight"], ["y"]),
    ]
    graph = read(tmp_path, steps, {"weight": np.ones((2, 2), np.float32)})
    layers = [Layer("narrow_node", "CAST", [], "narrow")]  # as in TensorRT 8.6, of FP32
    layers.append(Layer("back_node", "IDENTITY", layers[-1:], "back"))
    layers.append(Layer("y_node", "MATRIX_MULTIPLY", layers[-1:], "y"))
    network = SimpleNamespace(num_layers=len(layers), get_layer=layers.__getitem__)
    found = []
    precision.configure(TRT, network, SimpleNamespace(set_flag=found.append), graph, asked)
    assert not graph.fp16 and found == flags
    assert [layer.name for layer in layers if layer.precision] == pinned


@pytest.mark.parametrize(
    ("cast_to", "asked", "flags"),
    [
        ("float32", False, ["int8"]),
        ("float32", True, ["int8", "fp16"]),
        ("float16", False, ["int8", "fp16"]),
    ],
)
def test_q_dq_nodes_set_the_int8_flag_and_pin_no_layer(tmp_path, cast_to, asked, flags):
    steps = [
        node("Cast", ["x"], ["narrow"], to=onnx_writer.TYPES[cast_to]),
        node("Cast", ["narrow"], ["back"], to=onnx_writer.TYPES["float32"]),
        node("QuantizeLinear", ["back", "scale"], ["steps"]),
        node("DequantizeLinear", ["steps", "scale"], ["y"]),
    ]
    graph, found = read(tmp_path, steps, {"scale": np.float32(0.1)}), []
    layer = Layer("y_node", "DEQUANTIZE", [], "y")
    network = SimpleNamespace(num_layers=1, get_layer=lambda _: layer)
    precision.configure(TRT, network, SimpleNamespace(set_flag=found.append), graph, asked)
    assert found == flags and layer.precision is None


@pytest.mark.parametrize(("output_type", "declared"), [(1, None), (2, "int8")])
def test_a_frame_node_that_writes_int8_is_declared_so(tmp_path, output_type, declared):
    steps = [
        node("TrtDeformFrame", ["x"], ["image", "placement"], output_type=output_type),
        node("DequantizeLinear", ["image", "scale"], ["y"]),
    ]
    layers = [Layer("frame", "PLUGIN_V2", [], "image"), Layer("y_node", "DEQUANTIZE", [], "y")]
    network = SimpleNamespace(num_layers=2, get_layer=layers.__getitem__)
    graph = read(tmp_path, steps, {"scale": np.float32(0.1)})
    precision.configure(TRT, network, SimpleNamespace(set_flag=id), graph, False)
    assert [layer.output_type for layer in layers] == [declared, None]


@pytest.mark.gpu
def test_a_norm_with_deviations_above_256_survives_an_fp16_build(tmp_path):
    def marked(op, inputs, output, **attributes):
        return node(op, inputs, [output], name=f"fp32/{output}_node", **attributes)

    random = np.random.default_rng(0)
    x = 400 * random.standard_normal((4, 128, 64), np.float32)
    weight = random.standard_normal((64, 64), np.float32) / 8
    graph = [
        node("MatMul", ["x", "weight"], ["wide"]),
        marked("ReduceMean", ["wide"], "mean", axes=[-1]),
        marked("Sub", ["wide", "mean"], "centred"),
        marked("Pow", ["centred", "two"], "squares"),
        marked("ReduceMean", ["squares"], "variance", axes=[-1]),
        marked("Add", ["variance", "epsilon"], "safe"),
        marked("Sqrt", ["safe"], "deviation"),
        marked("Div", ["centred", "deviation"], "normal"),
        node("MatMul", ["normal", "weight"], ["y"]),
    ]
    constants = {"weight": weight, "two": np.float32(2), "epsilon": np.float32(1e-5)}
    (tmp_path / "m.onnx").write_bytes(onnx_writer.model(graph, {"x": x}, {"y": x}, constants))
    wide = x.astype(np.float64) @ weight
    expected = (wide - wide.mean(-1, keepdims=True)) / wide.std(-1, keepdims=True) @ weight
    with Engine(build_engine(tmp_path / "m.onnx", fp16=True)) as engine:
        assert relative_error(engine(x)["y"], expected) < 5e-3
