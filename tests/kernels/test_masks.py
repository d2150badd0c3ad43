"""The mask kernels against the float64 reference, on the GPU and on the CPU."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gpu import ExactBuffer, new_stream
from benchmarks.masks import Launch, Scene, objects
from trt_deform.errors import PluginError
from trt_deform.formats.detector import Description
from trt_deform.formats.masks import FILLED, HEIGHT, WIDTH, words_used
from trt_deform.library import abi
from trt_deform.system import driver

from .emulation import GuardedBuffer

YOLO = {"masks": {"crop": True}, "resize": "letterbox"}
DETR = {"masks": {"bias": -0.6}}
NEAREST = {"masks": {"grid": (48, 56), "nearest": True}}


def noise(settings, frame, cells=(8, 10), rows=3, channels=5, dtype="f4", size=(32, 40)):
    """Masks that are all edge, in boxes that may reach beyond the frame."""
    random = np.random.default_rng(frame)
    corners = np.sort(random.uniform(-0.2, 1.2, (rows, 2, 2)), 1) * frame[::-1]
    return Scene(
        Description("yolo", size, ("a",), **settings),
        frame,
        random.normal(size=(rows, channels)).astype("f4"),
        random.normal(size=(channels, *cells)).astype(dtype),
        corners.reshape(rows, 4).astype("f4"),
        np.linspace(0.9, 0.1, rows, dtype="f4"),
        rows,
    )


def not_finite(settings):
    """Rounding would decide a pixel at a cell's very centre, or midway between two infinities."""
    scene = noise(settings, (48, 68), rows=7)
    scene.prototypes[0] = abs(scene.prototypes[0])
    scene.prototypes[1, [1, 4, 6], [8, 1, 5]] = np.nan, np.inf, -np.inf
    scene.coefficients[1], scene.coefficients[2, 0] = np.nan, -np.inf
    scene.coefficients[2, 1] = 0
    scene.boxes[3:] = [[np.nan] * 4, [-np.inf, -np.inf, np.inf, 1e30], [0, 0, 0, 9], [30, 30, 5, 5]]
    return scene


SCENES = {
    "bars of whole cells": lambda: noise(YOLO, (48, 120)),
    "bars of half cells": lambda: noise(YOLO, (60, 120), dtype="f2"),
    "bars of single pixels": lambda: noise(YOLO, (97, 61)),
    "bars below": lambda: noise({**DETR, "resize": "letterbox-corner", "fit": (30, 37)}, (33, 95)),
    "bars rounded down": lambda: noise({**YOLO, "rounding": ("down", "down")}, (47, 79)),
    "cells of no whole size": lambda: noise(YOLO, (50, 111), (7, 9)),
    "stretched": lambda: noise(DETR, (65, 129), (7, 11), dtype="f2"),
    "smaller than the cells": lambda: noise(DETR, (5, 7), (32, 40)),
    "one pixel": lambda: noise(DETR, (1, 1), rows=8),
    "one cell": lambda: noise(DETR, (9, 64), (1, 1), rows=8),
    "the widest frame": lambda: noise(DETR, (2, 16384), rows=1),
    "nearest": lambda: noise(NEAREST, (135, 77)),
    "nearest from a smaller grid": lambda: noise(NEAREST, (70, 33), (64, 61)),
    "nearest with bars": lambda: noise({**NEAREST, "resize": "letterbox"}, (31, 90)),
    "a bilinear grid": lambda: noise({"masks": {"grid": (13, 29)}}, (40, 67)),
    "another size of mask": lambda: replace(noise(YOLO, (30, 50)), pixels=(75, 101)),
    "the most channels": lambda: noise(DETR, (20, 33), channels=1024, rows=2),
    "many rows": lambda: noise(YOLO, (12, 35), (4, 5), rows=35),
    "a count": lambda: replace(noise(DETR, (20, 33), rows=10), count=2),
    "a threshold": lambda: replace(noise(DETR, (20, 33), rows=17), threshold=0.5),
    "a refused frame": lambda: replace(noise(DETR, (20, 33)), count=-1),
    "not finite": lambda: not_finite(DETR),
    "boxes not finite": lambda: not_finite(YOLO),
    "objects": lambda: objects("rfdetr", (130, 250), count=3, rows=4, channels=6),
}
#: A pixel may go either way if its logit is this near to zero: FP32 sums and places it.
DOUBT = 1e-3


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def launch(request):
    buffer = ExactBuffer if request.param == "gpu" else GuardedBuffer
    library = request.getfixturevalue(request.param)
    return lambda scene, **options: Launch(library, scene, buffer, **options)


def check(packed, scene):
    least, most = (scene.reference(shift) for shift in (-DOUBT, DOUBT))
    found = packed.unpacked(range(len(least)))
    assert not (least & ~found).any() and not (found & ~most).any()
    assert np.array_equal(packed.windows[: len(found), FILLED], found.any((1, 2)))
    assert not packed.windows[len(found) :].any()
    return found


@pytest.mark.parametrize("name", SCENES)
def test_masks(launch, name):
    scene = SCENES[name]()
    found = check(launch(scene).run(), scene)
    assert len(found) == {"a count": 2, "a threshold": 9}.get(name, max(scene.count, 0))
    assert np.sum(found != scene.reference()) <= 1
    assert name == "a refused frame" or 0 < found.mean() < 1


def test_the_check_finds_a_mask_that_is_a_pixel_off(launch):
    scene = SCENES["objects"]()
    packed = launch(scene).run()
    packed.windows[0, 1] += 1
    with pytest.raises(AssertionError):
        check(packed, scene)


def test_a_window_is_little_more_than_its_object(launch):
    scene = SCENES["objects"]()
    packed = launch(scene).run()
    cell = np.divide(scene.frame, scene.prototypes.shape[1:])
    for mask, window in zip(scene.reference(), packed.windows):
        tight = np.array([mask.any(1).sum(), mask.any(0).sum()])
        assert (window[[HEIGHT, WIDTH]] <= tight + 3 * cell + 2).all()


def test_a_mask_without_room_gets_its_window_alone(launch):
    scene = SCENES["stretched"]()
    whole = launch(scene).run()
    needed = words_used(whole.windows)
    check(launch(scene, words=needed).run(), scene)
    short = launch(scene, words=needed - 1).run()
    assert words_used(short.windows) == needed and short.windows[:, FILLED].tolist() == [1, 1, 0]
    assert np.array_equal(short.unpacked([0, 1]), whole.unpacked([0, 1]))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("channels", 1025, "number of prototypes"),
        ("most", 0, "number of masks"),
        ("frame", (0, 4), "frame's height"),
        ("pixels", (4, 16385), "masks' height"),
        ("fit", (33, 40), "fit's height"),
        ("prototype_type", abi.INT8, "FP32 or FP16"),
        ("count", None, "`count`"),
        ("windows", 4, "multiple of 8"),
    ],
)
def test_wrong_arguments_are_refused(emulated, field, value, message):
    each = Launch(emulated, SCENES["stretched"](), GuardedBuffer)
    setattr(each.call, field, value)
    with pytest.raises(PluginError, match=message):
        each.run()


@pytest.mark.slow
def test_random_sizes(launch):
    random = np.random.default_rng(0)
    for settings in [YOLO, DETR, NEAREST] * 20:
        frame, cells = (tuple(random.integers(1, most, 2).tolist()) for most in (300, 40))
        size = tuple(int(side * random.integers(1, 5)) for side in cells)
        scene = noise(settings, frame, cells, size=size)
        check(launch(scene).run(), scene)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rfdetr", "yolo", "mask2former"])
def test_a_full_frame(launch, kind):
    """A block's threads then take several words each."""
    scene = objects(kind, count=2, rows=3, side=0.9)
    assert check(launch(scene).run(), scene).any((1, 2)).all()


@pytest.mark.gpu
def test_a_cuda_graph_captures_it(gpu):
    scene, stream = SCENES["objects"](), new_stream()
    each = Launch(gpu, scene, ExactBuffer)
    each.run()  # CUDA loads a kernel at its first launch
    graph = driver.CudaGraph.capture(stream, lambda: not each.enqueue(stream))
    each.poison()
    graph.launch(stream)
    check(each.read(), scene)
    graph.destroy()


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer_finds_nothing(library, tool):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer")
    names = list(SCENES) if tool == "memcheck" else ["boxes not finite", "a count"]
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1"]
    command += [sys.executable, "-m", __name__, library.path, *names]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout[:4000]
    assert f"{len(names)} scenes" in result.stdout
    assert "SUMMARY: 0 errors" in result.stdout or "(0 errors, 0 warnings)" in result.stdout


if __name__ == "__main__":
    with driver.primary_context(0):
        for name in sys.argv[2:]:
            Launch(abi.Library(sys.argv[1]), SCENES[name](), ExactBuffer).run()
    print(len(sys.argv[2:]), "scenes")
