"""The trained detectors in FP16 engines, from frames to boxes."""

import json
from functools import lru_cache

import numpy as np
import pytest

from benchmarks.detector_workloads import CAMERAS
from benchmarks.detectors import accuracy, bccd, decoding
from benchmarks.enlarging import enlarged
from tests.data import BCCD
from trt_deform import Detections, Detector, Engine
from trt_deform.comparison.compare import FP16_TOLERANCE, compare_case
from trt_deform.formats import examples, frames

from .layer_types import TIMED, after_the_frame
from .test_models import build, verified_error

pytestmark = pytest.mark.gpu
both = pytest.mark.parametrize("name", decoding.DECODERS)
#: A tenth of a point of mAP.
KEPT_WITHIN = 0.001


@pytest.fixture(scope="module")
def engine_of(exported, tmp_path_factory):
    @lru_cache(maxsize=None)
    def engine_of(name, **options):
        return build(exported(name), tmp_path_factory.mktemp(name) / "m.engine", True, **options)

    return engine_of


@pytest.fixture
def labels():
    return BCCD / "val.json" if BCCD.exists() else pytest.skip(f"needs the labels in {BCCD}")


def saved_boxes(case):
    """What PyTorch found, between the references of the two plugins."""
    count = int(case.outputs["count"].item())
    rows = (case.outputs[name][0, :count] for name in ("boxes", "scores", "labels"))
    return decoding.whole(Detections(*rows), frames.sizes_in(case.inputs)[0])


@both
def test_it_keeps_its_accuracy(exported, engine_of, labels, name, record_property):
    raw = examples.load(exported(f"{name}_raw")).cases
    whole = examples.load(exported(name)).cases[: len(raw)]
    sides = [decoding.DECODERS[name](case.outputs) for case in raw], list(map(saved_boxes, whole))
    by_pillow, by_torch = (bccd.average_precision(labels, side)[0] for side in sides)
    # In every mirroring, on the CPU. Unmirrored, that must be PyTorch's.
    wanted = json.loads(exported(name).with_suffix(".accuracy.json").read_text())["RGB"]
    assert wanted[0] == pytest.approx(by_torch, abs=KEPT_WITHIN / 10)
    with Detector(engine_of(name)) as detector:
        found = accuracy.in_each_mirroring(detector, BCCD)
    record_property(f"mAP of the whole {name}, and of its reference", (found, wanted))
    assert abs(np.mean(found) - np.mean(wanted)) <= KEPT_WITHIN
    assert abs(found[0] - by_pillow) <= 0.005


@pytest.mark.parametrize("name", [*decoding.DECODERS, "centernet_peaks"])
def test_it_passes_verify(exported, engine_of, name, record_property):
    error = verified_error(exported(name), engine_of(name), True)
    record_property(f"worst error of the whole {name}", error)


@both
@pytest.mark.usefixtures("labels")
def test_nv12_is_as_accurate_as_what_opencv_makes_of_it(engine_of, name, record_property):
    pytest.importorskip("cv2")
    with Detector(engine_of(name)) as detector:
        ours, theirs = (accuracy.in_each_mirroring(detector, BCCD, s) for s in accuracy.SOURCES[1:])
    record_property(f"mAP of {name} from NV12, and through OpenCV", (ours, theirs))
    assert min(ours) > 0.35 and abs(np.mean(ours) - np.mean(theirs)) <= KEPT_WITHIN


@both
def test_each_frame_of_a_batch_gives_what_it_gives_alone(exported, engine_of, name):
    cases = examples.load(exported(f"{name}_batch")).cases
    pictures = [frames.frames_in(case.inputs)[0] for case in cases[-4:]]
    assert len({picture.shape for picture in pictures}) > 1
    description = cases[0].detector
    with Engine(engine_of(f"{name}_batch", batch=4)) as engine:
        together = engine(frames.inputs_for(pictures, description))
        for slot, picture in enumerate(pictures):
            inputs = frames.inputs_for([picture], description)
            alone = examples.Case(inputs, engine(inputs), detector=description)
            for other in range(len(pictures)):
                outputs = {key: array[other : other + 1] for key, array in together.items()}
                results = compare_case(outputs, alone, FP16_TOLERANCE)
                assert all(result.passed for result in results) == (other == slot), results


@both
def test_the_first_convolution_reads_the_image_as_it_is(engine_of, name):
    layer = after_the_frame(engine_of(name))
    assert "conv" in layer["LayerType"].lower(), layer


@pytest.mark.parametrize("size", CAMERAS)
def test_a_cameras_frame_gives_the_examples_boxes(exported, engine_of, size):
    case = enlarged(examples.load(exported("centernet")).cases[0], CAMERAS[size])
    with Engine(engine_of("centernet")) as engine:
        results = compare_case(engine(case.inputs), case, FP16_TOLERANCE)
    assert all(result.passed for result in results), results


def test_the_activations_do_not_grow_with_the_largest_frame(exported, engine_of, tmp_path):
    large = engine_of("centernet", **TIMED)
    shapes = {"frame": [(1, 16, 16, 3), (1, 480, 640, 3), (1, 480, 640, 3)]}
    small = build(exported("centernet"), tmp_path / "small.engine", True, shapes=shapes, **TIMED)
    with Engine(small) as first, Engine(large) as second:
        sizes = [4 * np.prod(each.inputs["frame"].range[2]) for each in (first, second)]
        # The builds may choose other kernels, which changes far less than one copy would.
        assert sizes[1] - sizes[0] > 20 << 20
        assert second.activation_bytes - first.activation_bytes < 1 << 20
