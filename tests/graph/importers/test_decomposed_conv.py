"""rewrite warns of a deformable convolution in standard ops, and of nothing that resembles one."""

import onnx
import pytest

from tests.graph import attention, foreign
from tests.graph.build import Net
from trt_deform_export import lower, rewrite
from trt_deform_export.graph.pipeline import rewrite_model

torch = pytest.importorskip("torch")
samplers = pytest.importorskip("tests.graph.importers.samplers")
pytestmark = pytest.mark.filterwarnings("ignore")
conv2d = torch.nn.functional.conv2d


def tiled(samples, weight):
    """Each pixel's samples become a 3×3 tile, as deform_conv2d_onnx_exporter has them."""
    tiles = samples.unflatten(2, (3, 3)).permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)
    return conv2d(tiles, weight, stride=3)


def columns(samples, weight):
    return weight.flatten(1) @ samples.flatten(3).flatten(1, 2)


def tap_by_tap(samples, weight):
    return sum(conv2d(samples[:, :, k], weight.flatten(2)[:, :, k, None, None]) for k in range(9))


def sightings(report):
    return [text for text in report.warnings if "written out" in text]


def seen(folder, sample, finish, **options):
    path, layer = folder / "theirs.onnx", samplers.Sampled(sample, finish, **options)
    torch.onnx.export(layer, torch.randn(1, 4, 6, 8), path, dynamo=False, opset_version=16)
    return sightings(rewrite_model(onnx.load(path), [], None, False)[1])


@pytest.mark.parametrize(
    ("sample", "finish", "stride", "where"),
    [
        (samplers.indexed, tiled, 1, "Conv node '/Conv'"),
        (samplers.padded, columns, 2, "MatMul node '/MatMul'"),
        (samplers.grid_sample, tap_by_tap, 1, "Conv node '/Conv'"),
    ],
)
def test_each_form_is_named_once(tmp_path, sample, finish, stride, where):
    (warning,) = seen(tmp_path, sample, finish, stride=stride)
    assert warning.startswith("A deformable convolution") and where in warning
    assert "trt-deform export" in warning and "DeformConv" in warning


def test_what_lower_wrote_is_seen(tmp_path):
    onnx.save(foreign.foreign_model("DeformConv")[0], tmp_path / "a.onnx")
    assert not sightings(rewrite(tmp_path / "a.onnx", tmp_path / "b.onnx"))
    lower(tmp_path / "b.onnx", tmp_path / "c.onnx")
    assert len(sightings(rewrite(tmp_path / "c.onnx", tmp_path / "d.onnx"))) == 1


@pytest.mark.parametrize(
    ("finish", "taps"),
    [
        (lambda s, w: conv2d(s[:, :, 0], w, padding=1), 1),
        (lambda s, w: conv2d(s[:, :, 0], w[..., :1, :1]), 1),
        (lambda s, w: conv2d(s[:, :, 0], w[..., :2, :2], stride=2), 1),
        (lambda s, w: conv2d(torch.pixel_shuffle(s.flatten(1, 2), 2), w, stride=2, padding=1), 4),
        (lambda s, w: conv2d(s.transpose(1, 2).flatten(0, 1), w[..., :1, :1]), 9),
        (lambda s, w: conv2d(s.sum(2), w[..., :1, :1]), 9),
    ],
    ids=["warp", "warp, 1x1", "warp, patches", "upsampling", "several warps", "aggregation"],
)
def test_a_warp_is_not_taken_for_one(tmp_path, finish, taps):
    assert not seen(tmp_path, samplers.grid_sample, finish, taps=taps)


def test_attention_that_is_left_is_not_taken_for_one():
    model = attention.layer(Net(), attention.grid_samples(align_corners=1))
    report = rewrite_model(model, [], None, False)[1]
    assert report.left and not sightings(report)
