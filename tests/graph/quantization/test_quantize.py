"""Where `quantize` puts Q/DQ nodes, what it reports, and what it refuses."""

import logging
import re

import numpy as np
import onnx
import pytest

from tests.graph import foreign
from tests.graph.build import Net, error, input_types, run
from tests.graph.quantized import SHAPE, encoder, inputs, neck, network, on_integers, pairs
from trt_deform import ExportError, InputError, VerificationError, build_engine, verify
from trt_deform.cli import main
from trt_deform.formats import examples, onnx_file
from trt_deform.operators import nodes
from trt_deform_export import lower, quantize, rewrite
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.pipeline import lower_model
from trt_deform_export.graph.quantization import layers

LAYERS = [f"/{n}/Conv" for n in ("stem", "block/conv1", "block/conv10", "neck", "offset", "head")]
PLUGIN = "TrtDeformConv12"


@pytest.fixture
def quantized(tmp_path):
    def make(model=None, calibration=None, **options):
        onnx.save(model or network(), tmp_path / "m.onnx")
        given = inputs(32) if calibration is None else calibration
        report = quantize(tmp_path / "m.onnx", tmp_path / "q.onnx", given, **options)
        return report, onnx.load(report.path)

    return make


def test_pairs_stand_where_tensorrt_fuses_them(quantized):
    report, model = quantized()
    assert report.quantized == [*LAYERS[:5], PLUGIN, LAYERS[5], "/heat/Conv"]
    assert report.kept == {"/fc/MatMul": "linear"} and report.warnings == []
    assert input_types(model, nodes.CONV_INT8) == ["int8", "float32", "int32", "float32"]
    found = pairs(model)
    moves = {"MaxPool": [0], "Resize": [0], "Concat": [0, 1], "residual": [1]}
    layers = {key: [0, 1] for key in (*LAYERS, "/heat/Conv")}
    assert {k: list(v) for k, v in found.items()} == {**layers, **moves}
    assert all(len(found[name][1]) in (18, 32) and found[name][0].shape == () for name in LAYERS)
    joined = [found[name][i] for name, places in moves.items() for i in places]
    assert len({*map(float, joined), float(found["/neck/Conv"][0])}) == 1
    onnx.checker.check_model(lower_model(model), full_check=True)


def test_int8_plugins_follow_one_another_with_no_pair(quantized):
    x = inputs(32, shape=(1, 32, 8, 8))
    report, model = quantized(neck(8), x)
    made = {node.output[0]: node.op_type for node in model.graph.node}
    sources = [[made[n] for n in node.input[:2]] for node in model.graph.node if node.domain]
    assert sources == [["QuantizeLinear", "Conv"], [nodes.CONV_INT8, "Conv"]]
    assert len(report.quantized) == len(report.losses) == 6 and min(report.losses.values()) > 0.05
    got, want = (run(lower_model(each), {"x": x[:1]})[0] for each in (model, neck(8)))
    assert 0.005 < error(got, want) < 0.08


def test_an_encoders_attention_goes_with_the_linear_layers(quantized):
    x = inputs(32, shape=(1, 256, 64))
    with pytest.raises(ExportError, match=r"(?s)1 \(attention\).*Add --linear"):
        quantized(encoder(), x)
    report, model = quantized(encoder(), x, linear=True)
    assert input_types(model, nodes.ATTN_INT8) == ["int8", "int32", "float32", "float32"]
    assert list(report.kept.values()) == ["makes offsets or coordinates"]
    got, want = (run(lower_model(each), {"x": x[:1]})[0] for each in (model, encoder()))
    assert 0.005 < error(got, want) < 0.05


def test_batch_norm_goes_into_a_transposed_convolution(quantized):
    net, x = Net(), inputs(32)
    y = net.ConvTranspose(net.input("x", x[:1]), net.random(3, 8, 4, 4), strides=[2, 2])
    model = net.model(net.BatchNormalization(y, *net.random(3, 8), 1 + net.random(8) ** 2))
    _, result = quantized(model, x)
    assert result.graph.node[-1].op_type == "ConvTranspose"
    assert error(*(run(each, {"x": x[:1]})[0] for each in (result, model))) < 0.02


def test_each_convolution_names_its_kernel(quantized, tmp_path):
    """TensorRT 8 cannot parse one that has a pair on its weights and does not."""
    report, model = quantized()
    for node in model.graph.node:
        if node.op_type == "Conv" and node.name in LAYERS:
            (kernel,) = [a for a in node.attribute if a.name == "kernel_shape"]
            node.attribute.remove(kernel)
    onnx.save(model, report.path)
    rewrite(report.path, tmp_path / "next.onnx")
    layers = [node for node in onnx.load(tmp_path / "next.onnx").graph.node if node.name in LAYERS]
    assert [a.ints for n in layers for a in n.attribute if a.name == "kernel_shape"] == [[3, 3]] * 6


@pytest.mark.parametrize(
    ("channels", "attributes", "options", "reason"),
    [
        (32, {}, {"exclude": "TrtDeformConv*"}, "excluded"),
        (24, {}, {}, "has no INT8 form"),
        (32, {"offset_groups": 4}, {}, "has no INT8 form"),
        (32, {"mask_mode": 2}, {}, "has no INT8 form"),
    ],
)
def test_a_plugin_in_floats_keeps_its_offsets_layer_so(
    quantized, channels, attributes, options, reason
):
    net = Net()
    x = net.conv(net.input("x", inputs(1)), 3, channels)
    offset = net.conv(
        x, channels, 27 if "mask_mode" in attributes else 18 * attributes.get("offset_groups", 1)
    )
    y = net.plugin(
        nodes.CONV, x, offset, net.random(8, 3, 3, channels), padding=[1] * 4, **attributes
    )
    report, _ = quantized(net.model(y), **options)
    assert report.kept == {"Conv1": "makes offsets or coordinates", "TrtDeformConv2": reason}


def test_a_layer_computes_what_integers_do(quantized):
    net, x = Net(), inputs(32)
    weights = net.random(8, 3, 1, 1) * np.float32(np.logspace(-3, 1, 8))[:, None, None, None]
    weights[3] = 0
    _, model = quantized(net.model(net.Conv(net.input("x", x[:1]), weights)), x, method="max")
    scale, scales = abs(x).max() / 127, np.maximum(abs(weights).max((1, 2, 3)), 1e-9) / 127
    whole = np.rint(weights[..., 0, 0] / scales[:, None]).astype(int)
    sums = np.einsum("oc,nchw->nohw", whole, np.rint(x[:1] / scale).astype(int))
    (got,) = run(model, {"x": x[:1]})
    assert np.allclose(got / scales[:, None, None] / scale, sums, atol=0.01)


def test_the_default_method_clips_a_rare_outlier(quantized):
    x = inputs(200)
    x[7, 0, 0, 0] = 100
    models = (quantized(None, x, method=m, max_drop=99)[1] for m in ("max", "percentile"))
    ranges = [127 * pairs(model)[LAYERS[0]][0] for model in models]
    assert ranges[0] == pytest.approx(100) and 3.5 < ranges[1] < 6


@pytest.mark.parametrize("fp16", [False, True])
def test_verify_passes_integer_kernels_and_fails_wrong_results(quantized, fp16):
    report, model = quantized(fp16=fp16, exclude=PLUGIN)
    assert onnx_file.read(report.path).fp16 == fp16 and report.tolerance <= 0.07
    assert input_types(model, "MatMul")[0] == ("float16" if fp16 else "float32")
    assert set(LAYERS) - pairs(model).keys() == {"/offset/Conv"}
    first, second = examples.load(report.path).cases[:2]
    right = on_integers(model, first.inputs)
    assert verify(report.path, outputs=right).tolerance == report.tolerance
    for wrong in (second.outputs["y1"], 1.15 * right["y1"], np.roll(right["y1"], 1, -1)):
        with pytest.raises(VerificationError, match="y1"):
            verify(report.path, outputs={**right, "y1": wrong})


def test_the_drop_is_the_worst_outputs_error(quantized):
    x = inputs(32)
    report, model = quantized(None, x)
    sides = [lower_model(each) for each in (model, network())]
    got, want = (list(zip(*(run(side, {"x": one[None]}) for one in x))) for side in sides)
    worst = max(error(np.stack(a), np.stack(b)) for a, b in zip(got, want))
    assert report.agreement.drop == pytest.approx(100 * worst, rel=1e-3) and 0 < worst < 0.05


def with_a_fragile_layer():
    """Its input has one huge channel, which its weights ignore."""
    net = Net()
    gains = np.float32([200] + [1] * 15)[:, None, None]
    wide = net.Mul(net.conv(net.input("x", net.random(*SHAPE)), 3, 16), gains)
    fragile = net.Conv(wide, net.random(16, 16, 1, 1) * (gains[None] == 1))
    name = net.nodes[-1].name
    return net.model(net.conv(net.conv(fragile, 16, 16), 16, 16)), name


def test_max_drop_keeps_out_the_layer_that_loses_and_no_other(quantized):
    model, name = with_a_fragile_layer()
    report, written = quantized(model)
    assert next(iter(report.losses)) == name and report.losses[name] > 20
    assert report.kept == {name: "loses too much"} and report.agreement.drop <= 5
    assert len(pairs(written)) == 3 and name not in pairs(written)
    before = report.path.read_bytes()
    with pytest.raises(ExportError, match=r"cannot be held to 0\.01"):
        quantized(model, max_drop=0.01)
    assert report.path.read_bytes() == before


@pytest.mark.parametrize(
    ("pattern", "left_out"),
    [("block.conv1", [1]), ("/block/conv1/Conv", [1]), ("block", [1, 2]), ("*e?d", [5])],
)
def test_exclude_takes_whole_parts_of_names(quantized, pattern, left_out):
    report, model = quantized(exclude=pattern)
    assert [i for i, name in enumerate(LAYERS) if 1 not in pairs(model).get(name, ())] == left_out
    assert all(report.kept[LAYERS[i]] == "excluded" for i in left_out)


def test_a_decoder_stays_in_floats_unless_it_is_named(quantized):
    net = Net()
    rows = net.Reshape(net.conv(net.input("x", net.random(*SHAPE)), 3, 16), [1, 256, 16])
    memory = net.MatMul(rows, net.random(16, 16))
    _, best = net.TopK(net.ReduceMax(memory, axes=[2], keepdims=0), [20], outputs=2)
    model = net.model(net.MatMul(net.GatherElements(memory, net.Unsqueeze(best, [2]), axis=1),
                                 net.random(1, 8)))  # fmt: skip
    encoder, decoder = (n.name for n in model.graph.node if n.op_type == "MatMul")
    report, _ = quantized(model, linear=True)
    assert report.kept == {decoder: "in a decoder"} and encoder in report.quantized
    kept = float(re.search(r"top-k keeps (\S+)%", str(report))[1])
    assert 80 < kept < 100 and report.agreement.drop < 5
    assert decoder in quantized(model, include=decoder)[0].quantized
    assert "/offset/Conv" in quantized(include="*", exclude=PLUGIN)[0].kept


@pytest.mark.parametrize(
    "queries, kept", [("pixels", False), ("unknown", False), ("named", True), ("fixed", True)]
)
def test_attention_over_any_image_size_is_a_decoder_by_its_queries(queries, kept):
    net = Net()
    value = net.input("value", net.random(1, 12, 1, 8), {1: "pixels"})
    axes = {"pixels": {1: "pixels"}, "named": {1: "queries"}}.get(queries)
    places = net.input("places", net.random(1, 12, 1, 1, 2), axes)
    if queries == "unknown":  # as when positions are added to the pixels
        places = net.Reshape(places, net.input("shape", np.array([1, 12, 1, 1, 2])))
    weights = net.ReduceMax(places, axes=[4], keepdims=0)
    levels = np.array([[3, 4]], np.int32)
    rows = net.plugin("TrtDeformAttn", value, levels, places, weights, points=[1])
    model = net.model(net.MatMul(rows, net.random(8, 8)))
    names, reasons = layers.choose(Editor(model), linear=True)
    assert ("in a decoder" in reasons.values()) == kept and len(names) == (not kept)


@pytest.mark.parametrize(
    ("side", "width", "stride", "kept"),
    [(260, 16, 1, 2), (260, 32, 1, 1), (260, 16, 2, 1), (260, 32, 2, 0), (256, 16, 1, 0)],
)
def test_few_channels_on_a_large_map_stay_floats(side, width, stride, kept):
    net = Net()
    x = net.input("x", net.random(1, 3, side, side))
    stem = net.Conv(x, net.random(width, 3, 1, 1), strides=[stride] * 2)
    model = net.model(net.conv(net.conv(stem, width, 32), 32, 8))
    names, reasons = layers.choose(Editor(model))
    assert list(reasons.values()) == ["has few channels on a large map"] * kept
    assert len(names) == 3 - kept
    assert len(layers.choose(Editor(model), include=["*"])[0]) == 3


def test_the_upsampling_plugin_becomes_an_int8_layer(quantized):
    net = Net()
    x = net.conv(net.input("x", inputs(1)), 3, 8)
    larger = net.plugin(nodes.UPSAMPLE, x, net.Tanh(x), net.random(3, 3, 8), padding=[1, 1])
    source = net.model(net.conv(larger, 8, 8))
    report, model = quantized(source)
    assert len(report.quantized) == 3 and not any(node.domain for node in model.graph.node)
    got, want = (run(lower_model(each), net.feeds)[0] for each in (model, source))
    assert 0.001 < error(got, want) < 0.05


def test_with_nothing_to_quantize_the_remedy_is_one_that_works(quantized):
    net = Net()
    x = net.input("x", inputs(1))
    linear = net.model(net.MatMul(x, net.random(SHAPE[-1], 8)))
    decoder = net.model(net.conv(net.TopK(x, [4], outputs=2)[0], 3, 2))
    volume = net.model(net.Conv(net.Unsqueeze(x, [2]), net.random(8, 3, 1, 1, 1)))
    for model, remedy, options in (
        (linear, "Add --linear", {"linear": True}),
        (decoder, "Name layers with --include", {"include": "*"}),
        (volume, "Build it in FP16", None),
    ):
        with pytest.raises(ExportError, match=f"Remedy: {remedy}.$"):
            quantized(model)
        if options:
            assert quantized(model, **options)[0].quantized


def test_rewrite_and_lower_keep_the_pairs_and_the_limit(quantized, tmp_path):
    report, model = quantized(network(opset=11))
    for convert in (rewrite, lower):
        convert(report.path, tmp_path / "next.onnx")
        before, after = pairs(model).keys(), pairs(onnx.load(tmp_path / "next.onnx")).keys()
        lowered = {f"{PLUGIN}/{nodes.CONV_INT8}/Conv", "GridSample"} if convert is lower else set()
        assert set(LAYERS) <= before and after == before | lowered
        assert examples.load(tmp_path / "next.onnx").tolerance == report.tolerance


def test_the_examples_keep_the_shapes_that_build_goes_by(tmp_path):
    onnx.save(network(dynamic={0: "n"}), path := tmp_path / "m.onnx")
    rewrite(path, path, inputs=[{"x": inputs(2)}, {"x": inputs(1)}, {"x": inputs(5)}])
    quantize(path, path, inputs(32))
    sizes = [len(case.inputs["x"]) for case in examples.load(path).cases]
    assert list(dict.fromkeys(sizes)) == [2, 1, 5]


def test_bad_requests_are_named_and_write_nothing(quantized, tmp_path):
    net = Net()
    for kind, text, options in (
        (InputError, "name like 'conv'.*/stem/Conv", {"exclude": "conv"}),
        (InputError, "no method 'mean'", {"method": "mean"}),
        (InputError, "no drop", {"max_drop": -1}),
        (ExportError, "no layer to quantize.*excluded.*Exclude fewer", {"exclude": ["*"]}),
        (ExportError, "no layer", {"model": net.model(net.Relu(net.input("x", inputs(1))))}),
    ):
        with pytest.raises(kind, match=f"(?s){text}"):
            quantized(**options)
    with pytest.raises(ExportError, match="rewrite"):
        quantized(foreign.foreign_model(next(iter(foreign.CASES)))[0])
    assert not (tmp_path / "q.onnx").exists()
    with pytest.raises(InputError, match="Q/DQ nodes already"):
        quantized(quantized()[1])


def test_the_command(tmp_path, capsys):
    onnx.save(network(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", inputs(4))
    words = ["--calibration", tmp_path / "x.npy", "--exclude", "stem,head", "--max-drop", "20%"]
    assert main(["quantize", str(tmp_path / "m.onnx"), *map(str, words)]) == 0
    printed = capsys.readouterr()
    assert "6 of 9 layers in INT8" in printed.out and "Too few calibration inputs: 4" in printed.out
    assert "4/4" in printed.err
    assert LAYERS[1] in pairs(onnx.load(tmp_path / "m.int8.onnx"))


@pytest.mark.parametrize("fp16", [False, True])
def test_tensorrt_rtx_builds_the_layers_in_int8(quantized, fp16, caplog):
    pytest.importorskip("tensorrt_rtx")
    report, _ = quantized(fp16=fp16, exclude="heat", progress=False)
    with caplog.at_level(logging.DEBUG, "trt_deform"):
        build_engine(report.path, block_size="default", progress=False)
    pattern = r"Name: (\S+/Conv)\w*, LayerType: \w+, Inputs: .*?Datatype: (\w+)"
    types = dict(re.findall(pattern, caplog.text))
    assert sorted(name for name, kind in types.items() if kind == "Int8") == sorted(LAYERS)
    assert types["/heat/Conv"] == ("Half" if fp16 else "Float")
