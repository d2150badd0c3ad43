"""The float64 reference against torchvision, transformers and grid_sample."""

import numpy as np
import pytest

from benchmarks.gpu import relative_error
from trt_deform import reference
from trt_deform.operators import nodes

from . import cases

torch = pytest.importorskip("torch")


def tensors(case):
    return [torch.from_numpy(array.astype(np.float64)) for array in case.inputs]


def activated(y, a):
    layers = torch.nn.Identity(), torch.nn.ReLU(), torch.nn.LeakyReLU(a["slope"]), torch.nn.SiLU()
    return layers[a["relu"]](y).numpy()


@pytest.mark.parametrize("seed", range(24))
def test_conv_matches_torchvision(seed):
    from torchvision.ops import deform_conv2d

    case = cases.random_conv("float32", seed)
    a = nodes.with_defaults(case.op, case.attributes)
    x, offset, *rest = tensors(case)
    mask = rest.pop(0) if a["mask_mode"] == 1 else None
    if a["mask_mode"] == 2:
        offset, mask = offset.split(offset.shape[1] // 3 * 2, 1)
    if mask is not None and a["mask_sigmoid"]:
        mask = mask.sigmoid()
    top, left, bottom, right = a["padding"]
    x = torch.nn.functional.pad(x, (left, right, top, bottom))
    weight, bias = rest[0].permute(0, 3, 1, 2), rest[1] if rest[1:] else None
    y = deform_conv2d(x, offset, weight, bias, a["stride"], 0, a["dilation"], mask)
    assert relative_error(case.expected(), activated(y, a)) < 1e-12


@pytest.mark.parametrize("seed", range(4))
def test_int8_conv_is_a_product_of_whole_numbers(seed):
    from torchvision.ops import deform_conv2d

    case = cases.conv_int8("float32", (2, 8, 5, 6), 3, seed=seed, relu=seed, slope=0.1)
    (x, offset, mask, _, scales, bias), a = tensors(case), case.attributes
    columns = deform_conv2d(
        x, offset, torch.eye(72).double().view(72, 8, 3, 3), None, 1, 1, 1, mask.sigmoid()
    )
    filters = torch.tensor(case.inputs[3].view(np.int8)).permute(0, 3, 1, 2).flatten(1)
    sums = torch.einsum("ok,nkhw->nhwo", filters.long(), columns.round().long())
    y = (sums * scales * a["input_scale"] + bias).permute(0, 3, 1, 2)
    assert np.array_equal(
        case.expected(), np.rint(activated(y, a) / a["output_scale"]).clip(-128, 127)
    )


@pytest.mark.parametrize("seed", range(8))
def test_normalisation_matches_pytorch(seed):
    case, functional = cases.random_layer_norm("float32", seed), torch.nn.functional
    *rows, scale, bias = tensors(case)
    y = functional.layer_norm(sum(rows), scale.shape, scale, bias, case.attributes["epsilon"])
    assert relative_error(case.expected(), y.numpy()) < 1e-12
    case = cases.random_group_norm("float32", seed)
    x, scale, bias = tensors(case)
    y = functional.group_norm(x, len(scale) // case.attributes["group_size"], scale, bias)
    assert relative_error(case.expected(), activated(y, case.attributes)) < 1e-12


@pytest.mark.parametrize("seed", range(8))
def test_dense_attention_matches_pytorch(seed):
    case = cases.random_dense_attn("float32", seed)
    query, key, value = (x.transpose(1, 2) for x in tensors(case))
    scaled = query * case.attributes["scale"]
    y = torch.nn.functional.scaled_dot_product_attention(scaled, key, value, scale=1)
    assert relative_error(case.expected(), y.transpose(1, 2).numpy()) < 1e-12


@pytest.mark.parametrize("seed", range(8))
def test_upsampling_matches_pytorch(seed):
    case = cases.random_upsample("float32", seed)
    x, residual, weight = tensors(case)
    filters = weight.permute(2, 0, 1)[:, None]
    y = torch.nn.functional.conv_transpose2d(x, filters, groups=len(filters), **case.attributes)
    assert relative_error(case.expected(), (y + residual).numpy()) < 1e-12


@pytest.mark.parametrize("seed", range(24))
def test_aggregate_matches_grid_sample(seed):
    case = cases.random_aggregate("float32", seed)
    a = nodes.with_defaults(case.op, case.attributes)
    x, offset, *mask = tensors(case)
    (batch, height, width, _), (kh, kw), groups = x.shape, a["kernel"], a["groups"]
    taps = torch.cartesian_prod(torch.arange(kw), torch.arange(kh)).view(-1, 2)
    if a["remove_center"]:
        taps = torch.cat([taps[: len(taps) // 2], taps[len(taps) // 2 + 1 :]])
    rows, count = (*offset.shape[:3], groups), len(taps)
    if a["packed"]:
        offset, *mask = offset[..., : 3 * groups * count].reshape(*rows, -1).split(2 * count, -1)
    weights = mask[0].reshape(*rows, count)

    stride, padding, dilation, kernel = (
        torch.tensor(a[name][::-1]) for name in ("stride", "padding", "dilation", "kernel")
    )
    centre = dilation * (kernel - 1) // 2
    pixels = torch.stack(torch.meshgrid(*map(torch.arange, rows[2:0:-1]), indexing="xy"), -1)
    moved = a["offset_scale"] * (taps * dilation - centre + offset.reshape(*rows, count, 2))
    places = (pixels * stride - padding + centre)[:, :, None, None] + moved
    grid = (2 * places + 1) / torch.tensor([width, height]) - 1
    samples = torch.nn.functional.grid_sample(
        x.permute(0, 3, 1, 2).reshape(batch * groups, -1, height, width),
        grid.permute(0, 3, 1, 2, 4, 5).reshape(batch * groups, -1, count, 2),
        align_corners=False,
    ).view(batch, groups, -1, *rows[1:3], count)
    y = torch.einsum(
        "ngdhwk,nhwgk->nhwgd", samples, weights.softmax(-1) if a["softmax"] else weights
    )
    assert relative_error(case.expected(), y.flatten(3).numpy()) < 1e-12


def test_discrete_sample_on_a_pixels_edge_takes_the_later_pixel():
    """In floating point, (0.5 - 2 / 5) * 5 falls short of the edge at 0.5."""
    offsets = np.zeros((1, 4, 1, 1, 2))
    offsets[0, :, 0, 0, 0] = [-2, -1, 0, 1]
    value, anchors = np.arange(5.0).reshape(1, 5, 1, 1), np.full((1, 4, 1, 2), 0.5)
    inputs = [value, np.int32([[1, 5]]), offsets, np.ones((1, 4, 1, 1)), anchors]
    y = reference.compute(nodes.ATTN, inputs, {"points": (1,), "reference_mode": 1, "discrete": 1})
    assert y.ravel().tolist() == [1, 2, 3, 4]


def test_attention_matches_deformable_detr():
    from transformers.models.deformable_detr import modeling_deformable_detr as detr

    case = cases.attn("float32")
    value, shapes, locations, weights = tensors(case)
    levels = [tuple(size) for size in case.inputs[1].tolist()]
    locations, weights = locations.unflatten(3, (2, 4)), weights.unflatten(3, (2, 4))
    y = detr.MultiScaleDeformableAttention()(value, shapes, levels, None, locations, weights, 64)
    assert relative_error(case.expected(), y.numpy()) < 1e-12


@pytest.mark.parametrize("method", ["default", "discrete"])
@pytest.mark.parametrize("reference_mode", [0, 1, 2])
def test_attention_forms_match_rt_detr_v2(method, reference_mode):
    from transformers.models.rt_detr_v2 import modeling_rt_detr_v2 as detr

    form = {"reference_mode": reference_mode, "discrete": int(method == "discrete")}
    case = cases.attn("float32", points=(4, 4), softmax=1, **form)
    value, shapes, locations, logits, *anchors = tensors(case)
    locations = locations.unflatten(3, (2, 4))
    if reference_mode:
        anchor = anchors[0][:, :, None, :, None]
        step = 1 / shapes.flip(1)[:, None] if reference_mode == 1 else anchor[..., 2:] * 0.5 / 4
        locations = anchor[..., :2] + locations * step
    y = detr.multi_scale_deformable_attention_v2(
        value, case.inputs[1].tolist(), locations.flatten(3, 4), logits.softmax(-1), [4, 4], method
    )
    assert relative_error(case.expected(), y.numpy()) < 1e-12


@pytest.mark.parametrize("gate", [0, 1])
def test_multiview_is_attention_over_every_cameras_levels(gate):
    from transformers.models.deformable_detr import modeling_deformable_detr as detr

    case = cases.multiview("float32", spread=0.6, gate=gate)
    features, shapes, starts, locations, weights = tensors(case)
    if gate:
        weights = weights * ((locations > 0) & (locations < 1)).all(-1)[..., None, None]
    levels = [tuple(size) for size in case.inputs[1].reshape(-1, 2).tolist()]
    maps = [features[:, int(at) :][:, : h * w] for at, (h, w) in zip(starts.flatten(), levels)]
    value = torch.cat(maps, 1).unflatten(2, (4, -1))
    places = (
        locations.repeat_interleave(2, 3).transpose(2, 3)[:, :, None].expand(-1, -1, 4, -1, -1, -1)
    )
    weights = weights.flatten(3, 4).permute(0, 1, 4, 3, 2)
    y = detr.MultiScaleDeformableAttention()(value, shapes, levels, None, places, weights, 64)
    assert relative_error(case.expected(), y.numpy()) < 1e-12
    other = reference.compute(case.op, case.inputs, {"gate": 1 - gate})
    assert relative_error(other, y.numpy()) > 0.05
