"""The types around a detector's two plugin nodes, and the engines that TensorRT-RTX builds."""

import logging
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import pytest

from tests.graph.build import Net, attributes, image_readers
from tests.graph.passes.test_lower_detector import model_of
from tests.graph.precision.test_device_fp16 import from_file
from tests.graph.quantization import test_detectors as int8
from tests.kernels import detector_cases
from tests.marks import slow
from trt_deform import BuildError, Detector, build_engine, verify
from trt_deform.building import precision
from trt_deform.formats import engine_file, examples, onnx_file
from trt_deform.operators import nodes
from trt_deform.system import toolchain
from trt_deform_export import lower, quantize, rewrite
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.pipeline import lower_model, run_model

from .test_whole import HEADS, HEIGHT, STATED, WIDTH

MASKED = {"resize": "letterbox-corner", "pixel_mask": True}
#: The types in which an FP16 graph's decoding reads the network's outputs, if not FP32 alone.
TYPES = {"detr": "f2 f4", "detr-softmax": "f2 f4", "centernet": "f2 f2 f2"}


def written(folder, head, batch=1, fp16=False, **settings):
    """Each output is its table, times a convolution's mean that is nearly 1."""
    net = Net()
    x = net.input("x", net.random(batch, 3, HEIGHT, WIDTH))
    y = net.conv(net.conv(x, 3, 8), 8, 8)
    if settings.get("pixel_mask"):
        mask = net.input("pixel_mask", np.ones((batch, HEIGHT, WIDTH), np.int64))
        y = net.Mul(y, net.Unsqueeze(net.Cast(mask, to=1), [1]))
    gain = net.Add(net.Mul(net.ReduceMean(y, axes=[1, 2, 3]), 1e-3), 1.0)
    tables = [np.float32(table) for table in HEADS[head][0].values()]
    tables = tables[:: -1 if head in ("centernet", "detr-softmax") else 1]
    gains = [net.Reshape(gain, [batch] + [1] * table.ndim) for table in tables]
    outputs = [
        net.Add(net.Mul(net.Sub(each, 1.0), 1.0 * (table != table.round()).astype("f4")), table)
        for each, table in zip(gains, tables)
    ]
    model = net.model(*outputs)
    onnx.save(model, path := folder / "m.onnx")
    settings.update(head=head, outputs=[output.name for output in model.graph.output])
    settings.update({"classes": "a,b"} if head == "yolov5" else {})
    rewrite(path, path, fp16=fp16, detector={**STATED, **settings})
    return path


def assert_fp16(model, head, path):
    assert image_readers(model) == ["Conv"] and attributes(model, nodes.FRAME)["output_type"] == 1
    e = Editor(model)
    (decode,) = e.find(nodes.DECODE)
    types = [e.inferred[tensor].dtype for tensor in decode.inputs]
    assert types == [*TYPES.get(head, "f4").split(), "f4"]
    assert decode.inputs[-1].inputs[0].op == nodes.FRAME and not decode.name.startswith("fp32/")
    if head.startswith("yolo"):  # whose pixels are computed in FP32, and not merely cast to it
        assert decode.inputs[0].inputs[0].op != "Cast"
    assert verify(path, outputs=run_model(model, examples.load(path).cases[0].inputs)).passed


@pytest.mark.parametrize("head", HEADS)
def test_in_fp16_neither_node_needs_a_cast_and_pixels_stay_fp32(tmp_path, head):
    path = written(tmp_path, head, fp16=True)
    assert_fp16(onnx.load(path), head, path)
    source = written(tmp_path, head)
    on_device = from_file(source)
    rewrite(source, path, fp16=True)
    assert_fp16(onnx.load(path), head, path)
    assert_fp16(on_device, head, path)


def test_float_frames_do_not_hide_that_a_graph_is_fp16(tmp_path):
    assert onnx_file.read(written(tmp_path, "detr", fp16=True, frame_type="float32")).fp16
    assert not onnx_file.read(path := written(tmp_path, "detr", frame_type="float32")).fp16
    assert image_readers(from_file(path)) == ["Conv"]


def test_a_pinned_first_layer_gets_its_image_in_fp32(tmp_path):
    model = onnx.load(path := written(tmp_path, "detr"))
    next(node for node in model.graph.node if node.op_type == "Conv").name = "fp32/first"
    onnx.save(model, path)
    on_device = from_file(path)
    rewrite(path, path, fp16=True)
    for model in (on_device, onnx.load(path)):
        assert image_readers(model) == ["Conv"]
        assert attributes(model, nodes.FRAME)["output_type"] == 0


def test_a_weakly_typed_build_leaves_the_decodings_integers_alone():
    """Beside a lone cast to FP16 it pins every layer."""
    trt = mock.Mock(float32="float32", float16="float16")

    def tensors(*types):
        return [SimpleNamespace(dtype=dtype, is_shape_tensor=False) for dtype in types]

    layer = mock.Mock(num_inputs=2, num_outputs=5)
    layer.get_input = tensors("float32", "float32").__getitem__
    layer.get_output = tensors(*(each.dtype for each in nodes.Decode().outputs())).__getitem__
    network = SimpleNamespace(num_layers=1, get_layer=lambda _: layer)
    graph = SimpleNamespace(int8=False, fp16=False, has_fp16=True, nodes=[])
    precision.configure(trt, network, mock.Mock(), graph, False)
    assert [call.args for call in layer.set_output_type.mock_calls] == [
        (0, "float32"),
        (1, "float32"),
    ]


@pytest.mark.parametrize(
    ("head", "frame_type", "fault"),
    [
        ("detr", "uint8", "values of frame_layout.*lowered from.*with `--frame-type float32`"),
        ("yolo", "float32", "best 5,000 boxes.*lowered from.*without `--detector`"),
        ("yolo", "uint8", "best 5,000 boxes.*lowered from.*without `--detector`"),
    ],
)
def test_a_lowered_detector_runs_on_the_cpu_and_is_not_built(tmp_path, head, frame_type, fault):
    path = written(tmp_path, head, 2, frame_type=frame_type)
    lower(path, low := tmp_path / "low.onnx")
    model = onnx.load(low)
    assert model.graph.input == onnx.load(path).graph.input
    assert not any(node.domain for node in model.graph.node)
    boxes = HEADS[head][1][0]
    for found in Detector(low)([np.zeros((64, 192, 3), np.uint8)] * 3):
        np.testing.assert_allclose(found.boxes, boxes, atol=0.1)
    rewrite(low, again := tmp_path / "again.onnx")
    for file in (low, again):
        with pytest.raises(BuildError, match=f"(?s){fault}"):
            build_engine(file)


@pytest.fixture
def build(caplog):
    """Gives the type in which the first convolution reads its input."""
    pytest.importorskip("tensorrt_rtx")
    if toolchain.import_tensorrt().__name__ != "tensorrt_rtx":
        pytest.skip("only TensorRT-RTX builds without a GPU")

    def built(path, **options):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "trt_deform"):
            engine = build_engine(path, block_size="default", progress=False, **options)
        plugins = {node.op_type for node in onnx.load(path).graph.node if node.domain}
        assert all(op.encode() in engine_file.read(engine)[0] for op in plugins)
        pattern = r"Name: (?:Conv0|stem)\w*, LayerType: \w+, Inputs: .*?Datatype: (\w+)"
        return re.findall(pattern, caplog.text)[0]

    return built


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ("detr", {"batch": 2, **MASKED}),
        ("centernet", {"frame_type": "float32"}),
        *(slow(head, {}) for head in HEADS),
    ],
)
def test_tensorrt_rtx_builds_fp32_and_fp16(tmp_path, build, head, options):
    path = written(tmp_path, head, **options)
    assert (build(path), build(path, fp16=True)) == ("Float", "Half")
    assert build(written(tmp_path, head, fp16=True, **options)) == "Half"


@pytest.mark.parametrize("fp16", [False, True])
def test_tensorrt_rtx_builds_a_frame_in_int8(tmp_path, build, fp16):
    path = int8.whole(tmp_path, int8.table(batch=2))
    quantize(path, path, int8.photos(tmp_path, 4), max_drop=99, progress=False)
    assert build(path, fp16=fp16) == "Int8"


def test_tensorrt_rtx_builds_a_lowered_detector_of_floats_without_nms(tmp_path, build):
    lower(written(tmp_path, "centernet", frame_type="float32"), low := tmp_path / "low.onnx")
    assert build(low) == "Float"


def test_a_lowered_nms_inside_a_network_is_not_built(tmp_path):
    model, _ = model_of(detector_cases.head("yolo-end2end", iou=0.5, placed=False), dynamic=False)
    onnx.save(lower_model(model), tmp_path / "m.onnx")
    with pytest.raises(BuildError, match=r"(?s)best 5,000 boxes.*lowered from\.$"):
        build_engine(tmp_path / "m.onnx")
