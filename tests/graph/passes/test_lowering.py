import numpy as np
import onnx
import pytest

from tests.graph.build import Net, error, ops, pinned_ops, run
from trt_deform import Error, reference
from trt_deform.operators import nodes
from trt_deform_export.graph.compat.targets import TARGETS
from trt_deform_export.graph.pipeline import lower_model, run_model


def conv_inputs(net, a, batch, grow, kernel=(3, 5), bias=True):
    a = nodes.with_defaults(nodes.CONV, a)
    size = (7 + grow, 9 + 2 * grow)
    out = [
        (size[i] + sum(a["padding"][i::2]) - a["dilation"][i] * (kernel[i] - 1) - 1) // s + 1
        for i, s in enumerate(a["stride"])
    ]
    count = a["offset_groups"] * kernel[0] * kernel[1]
    offset = net.random(batch, count * (3 if a["mask_mode"] == 2 else 2), *out, scale=2)
    masks = [net.random(batch, count, *out)] * (a["mask_mode"] == 1)
    weights = [net.random(4, *kernel, 6 // a["groups"])] + [np.float32([1, -2, 3, 0])] * bias
    return [net.random(batch, 6, *size), offset, *masks, *weights]


def aggregate_inputs(net, a, batch, grow):
    a = nodes.with_defaults(nodes.AGGREGATE, a)
    size = (7 + grow, 9 + 2 * grow)
    geometry = zip(size, a["padding"], a["dilation"], a["kernel"], a["stride"])
    out = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, p, d, k, s in geometry]
    count = a["groups"] * (a["kernel"][0] * a["kernel"][1] - a["remove_center"])
    rows = [3 * count + 5] if a["packed"] else [2 * count, count]
    return [net.random(batch, *size, 6), *(net.random(batch, *out, row) for row in rows)]


def attn_inputs(net, a, batch, grow, anchor=None):
    a = nodes.with_defaults(nodes.ATTN, a)
    shapes = np.int32([[5 + grow, 8], [3, 2 + grow], [1, 4]])
    lead, count = (batch, 6 + grow, 2), sum(a["points"])
    rest = [net.random(*lead, count, 2, scale=0.4) + net.dtype(0.5), net.random(*lead, count)]
    if a["packed"]:
        rest = [np.concatenate([rest[0].reshape(*lead, -1), rest[1]], -1)]
    if not a["reference_mode"]:
        rest[0] = rest[0].astype(np.float32)
    else:
        rest.append(net.rng.random((anchor[0] or batch, lead[1], *anchor[1:]), np.float32))
    return [net.random(batch, shapes.prod(1).sum(), 2, 3), shapes, *rest]


def multiview_inputs(net, _, batch, grow):
    shapes = np.int32([[[5 + grow, 8], [3, 2]], [[1, 4], [2, 3 + grow]]])
    areas, views = shapes.prod(2), (batch, 6 + grow, 3, 2)
    starts = np.int32(areas.cumsum().reshape(2, 2) - areas)
    locations = np.float32(net.random(*views, 2, scale=0.4) + 0.5)
    return [net.random(batch, areas.sum(), 6), shapes, starts, locations, net.random(*views, 2, 3)]


ODD = {"stride": [2, 1], "dilation": [1, 2]}
POINTS = {"points": [2, 4, 3]}
FORMS = [
    (nodes.CONV, {}, {"bias": False}),
    (nodes.CONV, {"mask_mode": 1, "padding": [1, 2, 0, 3], **ODD}, {}),
    (nodes.CONV, {"mask_mode": 1, "mask_sigmoid": 1, "groups": 2, "offset_groups": 3}, {}),
    (nodes.CONV, {"mask_mode": 2, "mask_sigmoid": 1, "offset_groups": 2, "relu": 1}, {}),
    (nodes.CONV, {"mask_mode": 2}, {"kernel": (1, 1)}),
    (nodes.AGGREGATE, {}, {}),
    (nodes.AGGREGATE, {"kernel": [2, 4], "padding": [1, 2], "offset_scale": 1.5, **ODD}, {}),
    (nodes.AGGREGATE, {"kernel": [3, 5], "remove_center": 1, "groups": 3, "softmax": 1}, {}),
    (nodes.AGGREGATE, {"packed": 1, "groups": 2, "softmax": 1, "padding": [1, 1]}, {}),
    (nodes.ATTN, POINTS, {}),
    (nodes.ATTN, {**POINTS, "packed": 1, "softmax": 1}, {}),
    (nodes.ATTN, {**POINTS, "discrete": 1}, {}),
    (nodes.ATTN, {**POINTS, "discrete": 2}, {}),
    (nodes.ATTN, {**POINTS, "reference_mode": 1, "softmax": 1}, {"anchor": (0, 3, 2)}),
    (nodes.ATTN, {**POINTS, "reference_mode": 1, "packed": 1}, {"anchor": (1, 1, 4)}),
    (nodes.ATTN, {**POINTS, "reference_mode": 1}, {"anchor": (0, 3, 6)}),
    (nodes.ATTN, {**POINTS, "reference_mode": 2, "box_scale": 0.75}, {"anchor": (0, 1, 4)}),
    (nodes.ATTN, {**POINTS, "reference_mode": 2, "discrete": 1}, {"anchor": (1, 3, 4)}),
    (nodes.MULTIVIEW, {}, {}),
    (nodes.MULTIVIEW, {"gate": 0}, {}),
]
MAKERS = {
    nodes.CONV: conv_inputs,
    nodes.AGGREGATE: aggregate_inputs,
    nodes.ATTN: attn_inputs,
    nodes.MULTIVIEW: multiview_inputs,
}


def single_node(op, attrs, options, dynamic=False, **net_options):
    """A model of one node, with the inputs of each shape that it takes."""
    net = Net(**net_options)
    cases = [MAKERS[op](net, attrs, *shape, **options) for shape in ((2, 0), (3, 2))]
    for index, (one, other) in enumerate(zip(*cases)):
        axes = [axis for axis in range(one.ndim) if one.shape[axis] != other.shape[axis]]
        net.input(f"i{index}", one, {axis: f"d{index}{axis}" for axis in axes if dynamic})
    model = net.model(net.plugin(op, *net.feeds, **attrs))
    return model, [dict(zip(net.feeds, case)) for case in cases[: 1 + dynamic]]


@pytest.mark.parametrize(("op", "attrs", "options"), FORMS)
@pytest.mark.parametrize(
    ("dynamic", "dtype", "opset"),
    [(False, np.float32, 13), (True, np.float32, 20), (True, np.float16, 17)],
)
def test_every_form_matches_the_reference(op, attrs, options, dynamic, dtype, opset):
    model, cases = single_node(op, attrs, options, dynamic, dtype=dtype, opset=opset)
    lowered = lower_model(model)
    onnx.checker.check_model(lowered, full_check=True)
    assert [(e.domain, e.version) for e in lowered.opset_import] == [("", max(opset, 16))]
    assert set(ops(lowered)) <= TARGETS["jetpack5"].ops
    for feeds in cases:
        expected = reference.compute(op, list(feeds.values()), attrs)
        for actual in (run(lowered, feeds)[0], run_model(model, feeds)["y"]):
            assert actual.dtype == dtype
            assert error(actual, expected) < (1e-5 if dtype == np.float32 else 2e-3)


def test_only_coordinates_and_sampling_are_pinned():
    model, _ = single_node(*FORMS[3])
    found = pinned_ops(lower_model(model))
    assert found["GridSample"] == 1 and found["Add"] >= 1
    assert not found["Conv"] and not found["Sigmoid"] and not found["Relu"]


def test_an_opset_11_file_is_raised():
    model, (feeds,) = single_node(*FORMS[9], opset=11)
    expected = reference.compute(nodes.ATTN, list(feeds.values()), POINTS)
    assert error(run(lower_model(model), feeds)[0], expected) < 1e-5


def test_run_model_gives_a_plugin_output_by_name_and_leaves_the_model_alone():
    net = Net()
    arrays = conv_inputs(net, {}, 1, 0)
    layer = net.plugin(nodes.CONV, net.input("x", arrays[0]), *arrays[1:])
    model = net.model(net.Neg(layer))
    before = model.SerializeToString()
    outputs = run_model(model, net.feeds, [layer])
    assert error(outputs[layer], reference.compute(nodes.CONV, arrays, {})) < 1e-5
    assert np.array_equal(outputs["y"], -outputs[layer])
    assert model.SerializeToString() == before
    with pytest.raises(Error, match="'x' is missing"):
        run_model(model, {})
