import doctest

import onnx
import pytest
import torch
import torchvision

from tests.export.parity import Calls, assert_computes, assert_exports
from tests.export.research import truth
from trt_deform.errors import InputError
from trt_deform.operators import nodes
from trt_deform_export import functional
from trt_deform_export.functional import (
    deform_aggregate,
    deform_attn,
    deform_conv,
    deform_multiview,
)

LEVELS = [(5, 7), (3, 4)]
GEOMETRY = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
both_exporters = pytest.mark.parametrize("exporter", ["tracing", "dynamo"])


def close(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= 1e-5 * expected.norm()


def conv_inputs(batch=2):
    shapes = (batch, 6, 9, 12), (batch, 90, 5, 8), (batch, 45, 5, 8)
    return tuple(torch.randn(shape) for shape in shapes)


@pytest.mark.parametrize("modulated", [False, True])
def test_conv_and_its_gradients_match_torchvision(modulated):
    x, offset, mask = conv_inputs()
    tensors = [t.requires_grad_() for t in (x, offset, torch.randn(4, 3, 3, 5), torch.randn(4))]
    options = {**GEOMETRY, "mask": mask if modulated else None}
    ours = deform_conv(*tensors, **options)
    theirs = torchvision.ops.deform_conv2d(*tensors, **options)
    close(ours, theirs)
    for pair in zip(*(torch.autograd.grad(y.square().sum(), tensors) for y in (ours, theirs))):
        close(*pair)


def test_wild_offsets_add_nothing():
    offset = torch.tensor([torch.nan, torch.inf, -1e9]).repeat(6).reshape(1, 18, 1, 1)
    assert deform_conv(torch.ones(1, 1, 3, 3), offset, torch.ones(1, 1, 3, 3)).item() == 0


@pytest.mark.parametrize("packed", [0, 1])
@pytest.mark.parametrize("extras", [0, 1])
def test_aggregate_matches_the_reference(packed, extras):
    samples = 2 * (15 - extras)
    rows = [96] if packed else [2 * samples, samples]
    inputs = [torch.randn(2, 9, 12, 6), *(torch.randn(2, 5, 8, row) for row in rows)]
    options = {"groups": 2, "offset_scale": 1.5, "remove_center": extras, "softmax": extras}
    close(
        deform_aggregate(*inputs, kernel_size=(3, 5), **GEOMETRY, **options),
        truth(nodes.AGGREGATE, inputs, kernel=(3, 5), packed=packed, **GEOMETRY, **options),
    )


def attn_inputs(batch=2):
    return torch.randn(batch, 47, 2, 4), torch.rand(batch, 9, 2, 6, 2), torch.rand(batch, 9, 2, 6)


@pytest.mark.parametrize(
    "options", [{}, {"softmax": 1}, {"discrete": 1}, {"discrete": 2}, {"points": [2, 4]}]
)
def test_attn_matches_the_reference(options):
    value, locations, weights = attn_inputs()
    locations = 1.4 * locations - 0.2
    inputs = [value, torch.tensor(LEVELS), locations, weights]
    expected = truth(nodes.ATTN, inputs, **{"points": [3, 3], **options})
    close(deform_attn(value, LEVELS, locations, weights, **options), expected)
    packed = torch.cat([locations.flatten(3), weights], -1)
    close(deform_attn(value, LEVELS, packed, **options), expected)


@pytest.mark.parametrize(
    ("keyword", "mode", "shape"),
    [
        ("reference_points", 1, (2, 9, 2, 2)),
        ("reference_points", 1, (1, 9, 1, 4)),
        ("reference_boxes", 2, (2, 9, 1, 4)),
    ],
)
def test_attn_from_references(keyword, mode, shape):
    value, offsets, weights = attn_inputs()
    anchors = torch.rand(shape)
    inputs = [value, torch.tensor(LEVELS), offsets, weights, anchors]
    close(
        deform_attn(value, LEVELS, offsets, weights, points=[2, 4], **{keyword: anchors}),
        truth(nodes.ATTN, inputs, points=[2, 4], reference_mode=mode),
    )


@both_exporters
def test_conv_exports(path, exporter):
    weight = torch.randn(4, 3, 3, 5)
    model = Calls(lambda x, o, m: deform_conv(x, o, weight, mask=m, block_size=128, **GEOMETRY))
    assert_exports(model, conv_inputs(1), path, nodes.CONV, 1, exporter)
    assert_computes(path, model, *conv_inputs(3))
    node = next(node for node in onnx.load(path).graph.node if node.domain == nodes.DOMAIN)
    fields = {field.name: onnx.helper.get_attribute_value(field) for field in node.attribute}
    assert fields["block_size"] == 128
    assert (fields["plugin_version"], fields["plugin_namespace"]) == (b"1", b"")


@both_exporters
def test_aggregate_exports(path, exporter):
    def inputs(batch):
        return torch.randn(batch, 9, 12, 6), torch.randn(batch, 5, 8, 96)

    options = {"kernel_size": (3, 5), "groups": 2, "offset_scale": 2, "softmax": True}
    model = Calls(lambda *tensors: deform_aggregate(*tensors, **GEOMETRY, **options))
    assert_exports(model, inputs(1), path, nodes.AGGREGATE, 1, exporter)
    assert_computes(path, model, *inputs(3))


@both_exporters
def test_attn_exports(path, exporter):
    def attend(value, offsets, logits, boxes):
        return deform_attn(value, LEVELS, offsets, logits, reference_boxes=boxes, softmax=True)

    model = Calls(attend)
    assert_exports(model, (*attn_inputs(1), torch.rand(1, 9, 1, 4)), path, nodes.ATTN, 1, exporter)
    assert_computes(path, model, *attn_inputs(3), torch.rand(3, 9, 1, 4))


@both_exporters
@pytest.mark.parametrize("gate", [False, True])
def test_multiview_exports(path, exporter, gate):
    def inputs(batch):
        locations = 1.4 * torch.rand(batch, 5, 3, 2, 2) - 0.2
        return torch.randn(batch, 94, 6), locations, torch.randn(batch, 5, 3, 2, 2, 3)

    tables = [LEVELS, LEVELS], [[0, 35], [47, 82]]
    model = Calls(lambda features, *rest: deform_multiview(features, *tables, *rest, gate=gate))
    assert_exports(model, inputs(1), path, nodes.MULTIVIEW, 1, exporter)
    assert_computes(path, model, *inputs(3))
    features, *rest = inputs(1)
    with pytest.raises(InputError, match="do not lie within the features' 93 pixels"):
        model(features[:, 1:], *rest)


def test_wrong_shapes_are_refused_with_expected_and_actual():
    x, offset, mask = conv_inputs()
    weight = torch.randn(4, 3, 3, 5)
    with pytest.raises(InputError, match=r"offset must be \[2, 90, 7, 8\], got \[2, 90, 5, 8\]"):
        deform_conv(x, offset, weight)
    with pytest.raises(InputError, match=r"mask must be \[2, 45, 5, 8\], got \[2, 9, 5, 8\]"):
        deform_conv(x, offset, weight, mask=mask[:, :9], **GEOMETRY)
    with pytest.raises(InputError, match="block_size must be one of"):
        deform_conv(x, offset, weight, block_size=100, **GEOMETRY)
    with pytest.raises(InputError, match="needs 27 channels, got 24"):
        deform_aggregate(torch.randn(1, 3, 3, 4), torch.randn(1, 1, 1, 24))
    value, locations, weights = attn_inputs()
    with pytest.raises(InputError, match="do not have value's 47 pixels"):
        deform_attn(value, [(5, 7), (3, 3)], locations, weights)
    with pytest.raises(InputError, match="2 counts that sum to 6"):
        deform_attn(value, LEVELS, locations, weights, points=[1, 2])


def test_the_docstrings_examples():
    assert doctest.testmod(functional) == (0, 8)
