"""tensorRT_Pro's node, whose attribute names the plugin."""

import json

import numpy as np
import onnx
import pytest

from tests.graph import foreign
from tests.graph.build import Net, error, ops
from trt_deform import Error, build_engine
from trt_deform.operators import nodes
from trt_deform_export.graph import rewrite
from trt_deform_export.graph.pipeline import run_model

USUAL = {"stride": [1, 1], "padding": [1, 1], "dilation": [1, 1], "deformable_groups": 1}


def written(path, info, geometry=USUAL, kernel=3, bias=True, name="DCNv2"):
    """Its inputs, and what the layer gives for them."""
    net = Net(opset=9)
    stride, padding, dilation = (np.broadcast_to(geometry[key], 2) for key in list(USUAL)[:3])
    size = ((9, 12) + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
    taps = geometry["deformable_groups"] * kernel**2
    x, both = net.random(2, 4, 9, 12), net.random(2, 3 * taps, *size)
    filters = [net.random(6, 4, kernel, kernel), net.random(6) if bias else None]
    inputs = [net.input(key, array, foreign.BATCH) for key, array in (("x", x), ("both", both))]
    y = net.Plugin(*inputs, *filters[: 1 + bias], info=info)
    net.nodes[-1].attribute.append(onnx.helper.make_attribute("name", name))
    onnx.save(net.model(y), path)
    offset, mask = both[:, : 2 * taps], 1 / (1 + np.exp(-both[:, 2 * taps :]))
    return net.feeds, foreign.deform_conv(x, offset, mask, *filters, stride, padding, dilation)


@pytest.mark.parametrize(
    ("geometry", "options"),
    [
        (USUAL, {"info": "", "bias": False}),
        (USUAL, {}),
        ({"stride": [2, 1], "padding": [1, 2], "dilation": [1, 2], "deformable_groups": 2}, {}),
        ({"stride": 2, "padding": 2, "dilation": 1, "deformable_groups": 1}, {"kernel": 5}),
    ],
)
def test_dcnv2_is_converted(tmp_path, geometry, options):
    options = {"info": json.dumps(geometry), **options}
    feeds, expected = written(source := tmp_path / "theirs.onnx", geometry=geometry, **options)
    with pytest.raises(Error, match=r"(?s)DCNv2.*trt-deform rewrite"):
        build_engine(source)
    rewrite(source, path := tmp_path / "m.onnx", strict=True)
    assert ops(model := onnx.load(path)) == {nodes.CONV: 1}
    assert error(run_model(model, feeds)["y"], expected) < 1e-5


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"info": "", "name": "HSwish"}, "no known deformable operator"),
        ({"info": "", "kernel": 1}, "gives no padding"),
        ({"info": '{"clamp": 4}'}, "attribute 'clamp'"),
        *(({"info": text}, "no JSON object") for text in ("{'stride': 1}", "[1]", "3", 3)),
    ],
)
def test_what_may_mean_something_else_is_left(tmp_path, options, reason):
    written(source := tmp_path / "theirs.onnx", **options)
    report = rewrite(source, path := tmp_path / "m.onnx")
    assert reason in report.left[0] and ops(onnx.load(path)) == {"Plugin": 1}


@pytest.mark.parametrize("stride", [2, "1", None, [1.5, 1], [[1], [1]], {}, [1, 1, 1], 0])
def test_a_wrong_stride_is_named(tmp_path, stride):
    written(source := tmp_path / "theirs.onnx", json.dumps({"stride": stride}))
    with pytest.raises(Error, match=r"Plugin node .*(stride|offset)"):
        rewrite(source, tmp_path / "m.onnx")
