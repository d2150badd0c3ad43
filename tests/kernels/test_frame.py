"""The frame kernel against the reference, and the reference against Pillow, OpenCV and FFmpeg."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from benchmarks.detector_workloads import frames, layout
from trt_deform import PluginError, reference
from trt_deform.library import abi
from trt_deform.operators import nodes
from trt_deform.operators.frame import FIRST_NV12

from .detector_cases import FRAMES, random_frames

#: In a sample's own levels. The vertical pass rounds to 1/256, and its weights to 1/65535.
TOLERANCE = 0.01
#: The most that NV12's matrix multiplies a sample by: U for blue, in BT.709's limited range.
NV12_GAIN = 2.12


def expected(case):
    return reference.compute(case.op, case.inputs, case.attributes)


def levels_off(image, case):
    errors = (abs(image - expected(case)[0]).max((2, 3)) / case.attributes["scale"]).max(1)
    is_nv12 = len(case.inputs) > 1 and case.inputs[1][:, 2] >= FIRST_NV12
    return (errors / np.where(is_nv12, NV12_GAIN, 1)).max()


def check(node, case, plans):
    for plan in plans:
        assert levels_off(node.run(plan), case) < TOLERANCE, plan.block_size
        assert np.array_equal(node.read(1), expected(case)[1])


@pytest.mark.parametrize("name", FRAMES)
def test_hard_frames_with_every_block_size(node_of, name):
    case = FRAMES[name]()
    node = node_of(case)
    assert len(node.plans()) == 5
    check(node, case, node.plans())


@pytest.mark.parametrize("seed", range(40))
def test_mixed_batches(node_of, seed):
    case = random_frames(seed)
    node = node_of(case)
    check(node, case, node.plans()[seed % 3 :][:1])


@pytest.mark.parametrize("format", ["rgb", "nv12-bt709"])
def test_a_cameras_frame(node_of, format):
    case = frames([layout(1080, 1920, format)], resize=1)
    check(node_of(case), case, [None])


def test_a_wrong_result_is_seen(node_of):
    case = frames([layout(30, 50, "nv12-bt601")], size=(16, 24))
    image, (words, layouts) = node_of(case).run(), case.inputs
    for change in ({"antialias": 0}, {"bgr": 1}, {"resize": 1}, {"fit": (16, 23)}):
        assert levels_off(image, replace(case, attributes={**case.attributes, **change})) > 1
    for field in np.int32([[0, 0, 1, 0, 0], [0, 0, 2, 0, 0], [0, 0, 0, 0, -2]]):
        assert levels_off(image, replace(case, inputs=[words, layouts + field])) > 1


def test_only_right_layouts_are_read():
    _, placements = expected(FRAMES["refused layouts"]())
    assert placements[:, 4].tolist() == [6, 0] + [-1] * (len(placements) - 2)


@pytest.mark.parametrize(
    ("output_type", "kind", "format"),
    [
        *product((0, 1), [abi.HALF], (abi.LINEAR, abi.CHW2, abi.CHW4, abi.HWC8)),
        *product([2], [abi.INT8], (abi.LINEAR, abi.CHW4)),
    ],
)
def test_each_type_and_format_that_a_convolution_takes(node_of, output_type, kind, format):
    attributes = {"size": (9, 67), "resize": 1, "fill": (0.5, -9.0, 9.0), "output_scale": 0.015}
    case = frames([layout(20, 99), layout(9, 200)], output_type=output_type, **attributes)
    image, right = node_of(case, first=(kind, format)).run(), expected(case)[0]
    if kind == abi.INT8:
        assert abs(image - right).max() <= 1 and (image != right).mean() < 0.01
        assert (image.min(), image.max()) == (-128, 127)
    else:
        np.testing.assert_allclose(image, right, rtol=5e-4, atol=2e-4)


def test_an_output_that_was_not_offered_is_refused(node_of):
    case = frames([layout(4, 4)], size=(4, 4))
    for first in ((abi.FLOAT, abi.CHW4), (abi.INT8, abi.LINEAR), (abi.HALF, abi.CHW32)):
        with pytest.raises(PluginError, match="Output 0 must be 1x3x4x4"):
            node_of(case, first=first).run()
    with pytest.raises(PluginError, match="Output 0 must be 1x3x4x4"):
        int8 = frames([layout(4, 4)], size=(4, 4), output_type=2)
        node_of(int8, first=(abi.INT8, abi.CHW32)).run()
    node = node_of(case)
    with pytest.raises(PluginError, match="several outputs"):
        node.op.enqueue(node.tensors, [0, 0], 0)


def test_a_frame_at_an_odd_address_is_refused(node_of):
    node = node_of(frames([layout(4, 4)], size=(4, 4)))
    node.inputs[0].address += 1
    with pytest.raises(PluginError, match="multiple of 4 bytes"):
        node.run()


def resized(pixels, format, size, height=None, **attributes):
    """The reference's result in grey levels, [H, W, 3], for a frame in one array."""
    words = np.resize(pixels, -(-pixels.size // 4) * 4).view(np.int32)[None]
    inputs = [words, [layout(height or len(pixels), pixels.shape[1], format)]]
    return reference.compute(nodes.FRAME, inputs, {"size": size, **attributes})[0][0].transpose(
        1, 2, 0
    )


@pytest.mark.parametrize("size", [(20, 31), (97, 140), (5, 200), (61, 83)])
def test_the_reference_resizes_as_pillow_and_opencv_do(size):
    cv2, image = pytest.importorskip("cv2"), pytest.importorskip("PIL.Image")
    pixels = np.random.default_rng(0).integers(256, size=(61, 83, 4), dtype=np.uint8)
    planes = [image.fromarray(np.float32(pixels[..., c])) for c in range(3)]
    pillow = np.dstack([plane.resize(size[::-1], image.Resampling.BILINEAR) for plane in planes])
    opencv = cv2.resize(np.float32(pixels[..., :3]), size[::-1])
    assert abs(resized(pixels, "rgba", size, antialias=1) - pillow).max() < 1e-3
    assert abs(resized(pixels[..., :3], "rgb", size) - opencv).max() < 1e-2
    assert abs(resized(pixels[..., 2::-1], "bgr", size) - opencv).max() < 1e-2
    assert abs(resized(pixels, "bgra", size, bgr=1) - opencv).max() < 1e-2
    assert abs(resized(pixels[..., 0], "grey", size) - opencv[..., :1]).max() < 1e-2


def test_the_reference_converts_nv12_as_opencv_does():
    cv2 = pytest.importorskip("cv2")
    nv12 = np.random.default_rng(0).integers(16, 236, (60, 48), np.uint8)
    theirs = cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12)
    assert abs(resized(nv12, "nv12-bt601", (40, 48), 40) - theirs).max() < 1


@pytest.mark.parametrize("matrix", ["601", "709"])
@pytest.mark.parametrize("full", [False, True])
def test_the_reference_has_ffmpegs_colours(matrix, full):
    av = pytest.importorskip("av")
    samples = np.random.default_rng(0).integers(40, 216, (3, 8, 16), np.uint8)
    samples[1:] = samples[1:, ::2, ::2].repeat(2, 1).repeat(2, 2)
    source = {"src_colorspace": f"ITU{matrix}", "src_color_range": "JPEG" if full else "MPEG"}
    theirs = av.VideoFrame.from_ndarray(samples, "yuv444p").to_ndarray(format="rgb24", **source)
    nv12 = np.vstack([samples[0], np.dstack(samples[1:, ::2, ::2]).reshape(4, 16)])
    for other in (m + "-full" * f for m in ("601", "709") for f in (False, True)):
        error = abs(resized(nv12, f"nv12-bt{other}", (8, 16), 8) - theirs).max()
        assert (error < 1.5) == (other == matrix + "-full" * full), other
