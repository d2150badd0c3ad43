"""One graph for each foreign node, with its output computed independently in float64.

The formulas here follow the other projects' own conventions, one sample at a time, and share no
code with the product.
"""

from itertools import product

import numpy as np

from .build import Net


def bilinear(image, y, x):
    """image [H, W, C] at the points y and x, as a sum of tent weights over every row and column."""
    rows, columns = (
        np.maximum(0, 1 - abs(np.float64(place)[..., None] - np.arange(size)))
        for place, size in ((y, image.shape[0]), (x, image.shape[1]))
    )
    return np.einsum("...w,...wc->...c", columns, np.tensordot(rows, image, 1))


def softmax(logits):
    powers = np.exp(np.float64(logits))
    return powers / powers.sum(-1, keepdims=True)


def deform_conv(x, offset, mask, weight, bias, stride, top_left, dilation):
    outputs, inner, kh, kw = weight.shape
    batch, channels = x.shape[:2]
    groups, offset_groups = channels // inner, offset.shape[1] // (2 * kh * kw)
    width = channels // offset_groups
    oy, ox = np.indices(offset.shape[2:])
    columns = np.zeros((batch, *oy.shape, channels, kh, kw))
    for n, g, i, j in product(range(batch), range(offset_groups), range(kh), range(kw)):
        tap, part = (g * kh + i) * kw + j, slice(g * width, (g + 1) * width)
        y = oy * stride[0] - top_left[0] + i * dilation[0] + offset[n, 2 * tap]
        across = ox * stride[1] - top_left[1] + j * dilation[1] + offset[n, 2 * tap + 1]
        gain = 1 if mask is None else mask[n, tap, ..., None]
        columns[n, ..., part, i, j] = bilinear(x[n, part].transpose(1, 2, 0), y, across) * gain
    columns = columns.reshape(batch, *oy.shape, groups, -1)
    result = np.einsum("nhwgk,gok->ngohw", columns, weight.reshape(groups, outputs // groups, -1))
    return result.reshape(batch, outputs, *oy.shape) + (0 if bias is None else bias[:, None, None])


def dcnv3(x, offset, mask, kernel, stride, pad, dilation, scale, remove_center):
    """offset [N, Ho, Wo, G, K, 2] and mask [N, Ho, Wo, G, K]."""
    batch, *size, groups, _ = mask.shape
    maps, offset = x.reshape(*x.shape[:3], groups, -1), np.float64(offset)
    taps = list(product(range(kernel[1]), range(kernel[0])))
    taps = [tap for tap in taps if not (remove_center and tap == (kernel[1] // 2, kernel[0] // 2))]
    middle = [d * (k - 1) // 2 for d, k in zip(dilation, kernel)]
    result = np.zeros((batch, *size, groups, maps.shape[-1]))
    for n, g, (k, tap) in product(range(batch), range(groups), enumerate(taps)):
        y, across = (
            np.indices(size)[a] * stride[a]
            - pad[a]
            + middle[a]
            + scale * (tap[1 - a] * dilation[a] - middle[a] + offset[n, :, :, g, k, 1 - a])
            for a in (0, 1)
        )
        result[n, :, :, g] += bilinear(maps[n, :, :, g], y, across) * mask[n, :, :, g, k, None]
    return result.reshape(batch, *size, -1)


def attention(value, shapes, locations, weights):
    """[N, Q, M, D] from locations [N, Q, M, L, P, 2]."""
    batch, queries, heads = locations.shape[:3]
    result = np.zeros((batch, queries, heads, value.shape[-1]))
    levels = np.split(value, np.cumsum(shapes.prod(1))[:-1], axis=1)
    for n, m, (level, (h, w)) in product(range(batch), range(heads), enumerate(shapes)):
        x, y = np.moveaxis(locations[n, :, m, level] * (w, h) - 0.5, -1, 0)
        samples = bilinear(levels[level][n, :, m].reshape(h, w, -1), y, x)
        result[n, :, m] += (samples * weights[n, :, m, level, :, None]).sum(1)
    return result


def grid_sample(x, grid, align_corners=False):
    size = np.array(x.shape[:1:-1])
    unit = (np.float64(grid) + 1) / 2
    places = unit * (size - 1) if align_corners else unit * size - 0.5
    samples = [bilinear(a.transpose(1, 2, 0), p[..., 1], p[..., 0]) for a, p in zip(x, places)]
    return np.transpose(samples, (0, 3, 1, 2))


def rotate(image, degrees, centre):
    """Anticlockwise, with each pixel as a complex number."""
    y, x = np.indices(image.shape[1:]) + 0.5
    centre = complex(*centre)
    places = (x + 1j * y - centre) * np.exp(1j * np.radians(float(degrees))) + centre
    samples = bilinear(image.transpose(1, 2, 0), places.imag - 0.5, places.real - 0.5)
    return samples.transpose(2, 0, 1)


def instance_norm(rows, epsilon):
    centred = np.float64(rows) - rows.mean(2, keepdims=True)
    return centred / np.sqrt(centred.var(2, keepdims=True) + epsilon)


BATCH = {0: "batch"}
LEVELS = np.array([[6, 9], [3, 4]])
STARTS = np.array([0, 54])


def conv_case(net, op, domain):
    modulated = "MMCVDeformConv2d" not in op
    geometry = {"stride": [2, 1], "dilation": [1, 2]}
    x, weight = net.random(2, 6, 9, 12), net.random(4, 3, 3, 5)
    offset, mask, bias = net.random(2, 90, 5, 8, scale=2), net.random(2, 45, 5, 8), net.random(4)
    names = [net.input("x", x, BATCH), net.input("offset", offset, BATCH)]
    names += [net.input("mask", mask, BATCH), weight, bias] if modulated else [weight]
    if op == "DeformConv":
        names = [names[0], weight, names[1], bias, names[2]]
        attrs = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 2, 2, 2], "group": 2}
        attrs["offset_group"] = 3
    elif op == "ModulatedDeformConv2d":
        attrs = {**geometry, "padding": [1, 2], "group": 2, "deformable_group": 3}
    elif op.startswith("DCNv2"):
        spelling = "deformable_group" if op == "DCNv2" else "deformable_groups"
        attrs = {**geometry, "padding": [1, 2], "groups": 2, spelling: 3}
    else:
        four = domain == "mmdeploy" and not modulated
        attrs = {**geometry, "padding": [1, 1, 2, 2] if four else [1, 2]}
        attrs.update(groups=2, deform_groups=3)
    rest = (mask, weight, bias) if modulated else (None, weight, None)
    expected = deform_conv(x, offset, *rest, (2, 1), (1, 2), (1, 2))
    return net.op(op, *names, domain=domain, **attrs), expected


def aggregate_case(net, op, domain):
    geometry = ([3, 5], [2, 1], [1, 2], [1, 2])
    x = net.input("x", net.random(2, 9, 12, 6), BATCH)
    offset, mask = net.random(2, 5, 8, 2, 14, 2), net.random(2, 5, 8, 2, 14)
    expected = dcnv3(net.feeds["x"], offset, mask, *geometry, 1.5, True)
    attrs = {"group": 2, "group_channels": 3, "remove_center": 1}
    if op == "TRTDCNv3":
        stems, rows = ("kernel_", "stride_", "pad_", "dilation_"), {"offset": offset, "mask": mask}
        attrs.update(offset_scale=1.5, im2col_step=256)
    else:
        blocks = np.concatenate([offset.reshape(2, 5, 8, 2, -1), mask], -1).reshape(2, 5, 8, -1)
        stems, rows = "kspd", {"packed": np.concatenate([blocks, net.random(2, 5, 8, 4)], -1)}
        attrs.update(offscale=1.5, step=256)
    attrs.update((s + a, n) for s, pair in zip(stems, geometry) for a, n in zip("hw", pair))
    names = [net.input(name, row.reshape(2, 5, 8, -1), BATCH) for name, row in rows.items()]
    return net.op(op, x, *names, domain=domain, **attrs), expected


def attention_case(net, op, domain, shapes=LEVELS, starts=STARTS):
    value = net.input("value", net.random(2, 66, 2, 4), BATCH)
    pairs, weights = net.random(2, 7, 2, 2, 4, 2), net.random(2, 7, 2, 2, 4)
    if op.startswith("MultiScaleDeformableAttnTRT"):
        anchors = net.rng.random((2, 7, 1, 4)).astype(net.dtype)
        rows = {"offsets": pairs.reshape(2, 7, 2, -1), "logits": weights.reshape(2, 7, 2, -1)}
        names = [net.input(n, a, BATCH) for n, a in {"reference": anchors, **rows}.items()]
        steps = (pairs / LEVELS[:, None, ::-1]).reshape(2, 7, 2, 2, 2, 2, 2)
        pairs = (anchors.reshape(2, 7, 1, 1, 1, 2, 2) + steps).reshape(pairs.shape)
        weights = softmax(rows["logits"]).reshape(weights.shape)
    else:
        pairs = pairs / 3 + 0.5
        names = [starts, net.input("locations", pairs, BATCH), net.input("weights", weights, BATCH)]
    expected = attention(net.feeds["value"], LEVELS, pairs, weights)
    output = net.op(op, value, shapes, *names, domain=domain)
    return output, expected if "TRT" in op or op == "MSDAPlugin" else expected.reshape(2, 7, -1)


CASES = {
    "DeformConv": conv_case,
    "mmdeploy::MMCVDeformConv2d": conv_case,
    "mmcv::MMCVDeformConv2d": conv_case,
    "mmdeploy::MMCVModulatedDeformConv2d": conv_case,
    "mmcv::MMCVModulatedDeformConv2d": conv_case,
    "ModulatedDeformableConv2dTRT": conv_case,
    "ModulatedDeformableConv2dTRT2": conv_case,
    "ModulatedDeformConv2d": conv_case,
    "DCNv2": conv_case,
    "DCNv2_2": conv_case,
    "mmdeploy::TRTDCNv3": aggregate_case,
    "custom_op::DCNv4_Plugin": aggregate_case,
    "mmdeploy::MMCVMultiScaleDeformableAttention": attention_case,
    "custom_op::MultiScaleDeformableAttentionPlugin": attention_case,
    "MultiscaleDeformableAttnPlugin_TRT": attention_case,
    "MSDAPlugin": attention_case,
    "MultiScaleDeformableAttnTRT": attention_case,
    "MultiScaleDeformableAttnTRT2": attention_case,
}


def foreign_model(name, **options):
    """The model, its inputs and its expected output."""
    domain, _, op = name.rpartition("::")
    net = Net(opset={"DeformConv": 19, "DCNv2": 9}.get(op, 11), **options)
    output, expected = CASES[name](net, op, domain)
    return net.model(output), net.feeds, expected
