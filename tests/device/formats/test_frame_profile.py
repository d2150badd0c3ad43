"""The ranges that a whole detector's engine is built for."""

import pytest

from tests.data import REPOSITORY
from tests.device import onnx_writer
from tests.device.models import MODELS
from trt_deform import InputError, build_engine
from trt_deform.formats import detector, frame_profile, shapes, size_rules


def plan(folder, name, batch=None, low=None, usual=None, high=None, rule=None):
    path = MODELS[name].write(folder / "m.onnx")
    if rule:
        rules = size_rules.to_json({"frame": {0: rule}, "frame_layout": {0: rule}})
        path.write_bytes(path.read_bytes() + onnx_writer.metadata(size_rules.KEY, rules))
    given = shapes.Bounds(*(shapes.parse(text) if text else {} for text in (low, usual, high)))
    return frame_profile.plan(path, MODELS[name].description, given, batch)


_WORDS = 16 * 16 // 4, 1080 * 1920 * 3 // 4, 2160 * 3840


@pytest.mark.parametrize(
    ("name", "options", "batches", "words"),
    [
        ("packed", {}, (1, 1, 1), _WORDS),
        ("packed", {"batch": 4}, (1, 4, 4), _WORDS),
        ("packed", {"high": "4x2160x3840x3"}, (1, 4, 4), _WORDS),
        ("packed", {"high": "1x3840x3840x3", "batch": 2}, (1, 2, 2), (*_WORDS[:2], 3840**2)),
        ("packed", {"usual": "frame:1x720x1280x3"}, (1, 1, 1), (230400, 691200, 921600)),
        ("packed", {"high": "frame:2x4000,frame_layout:2x5"}, (1, 2, 2), (64, 4000, 4000)),
        ("packed", {"rule": size_rules.Rule(2)}, (2, 2, 2), _WORDS),
        ("packed", {"rule": size_rules.Rule(2), "batch": 6}, (2, 6, 6), _WORDS),
        ("packed_fixed", {}, (3, 3, 3), (64, 1152, 6144)),
        ("packed_fixed", {"high": "1x100x100x3"}, (3, 3, 3), (64, 1152, 10000)),
        ("packed_fixed", {"high": "3x100x100x3", "batch": 3}, (3, 3, 3), (64, 1152, 10000)),
    ],
)
def test_a_packed_detector(tmp_path, name, options, batches, words):
    ranges, _ = plan(tmp_path, name, **options)
    layouts = tuple((batch, 5) for batch in batches)
    assert ranges == {"frame": tuple(zip(batches, words)), "frame_layout": layouts}
    again, _ = frame_profile.plan(tmp_path / "m.onnx", MODELS[name].description, ranges)
    assert again == ranges  # as `verify --layers` builds from the side file


def test_a_detector_of_floats(tmp_path):
    frames = (1, 16, 16, 3), (2, 32, 48, 3), (2, 64, 96, 3)
    assert plan(tmp_path, "float_batch", 2) == ({"frame": frames}, frames)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("packed_fixed", {"batch": 4}, "exported for a batch of 3, not 4"),
        ("detector", {"batch": 2}, "--dynamic 0"),
        ("packed", {"batch": 2, "high": "4x64x64x3"}, "the shapes say 4"),
        ("packed", {"batch": 3, "rule": size_rules.Rule(2)}, "3x1080x1920x3: .* a multiple of 2"),
        ("packed", {"batch": 300}, "limit for a tensor"),
        ("packed", {"batch": 70000}, "limit of 65,535"),
        ("packed", {"usual": "1x3x640x640"}, "batch x height x width x 3"),
        ("packed", {"high": "1x16385x16x3"}, "up to 16384"),
        ("packed", {"low": "1x99x99x3", "high": "1x64x64x3"}, "out of order"),
        ("packed", {"low": "4x16x16x3", "high": "1x64x64x3"}, "out of order"),
        ("packed", {"usual": "image:1x64x64x3"}, "no input 'image'"),
        ("packed", {"high": "frame_layout:4x5"}, "follow from"),
    ],
)
def test_what_cannot_be_built(tmp_path, name, options, message):
    with pytest.raises(InputError, match=message):
        plan(tmp_path, name, **options)


@pytest.mark.parametrize(
    ("name", "batch", "message"),
    [("packed", 0, "not a batch"), ("packed", "4", "not a batch"), ("conv", 2, "is none")],
)
def test_what_is_no_batch(tmp_path, name, batch, message):
    with pytest.raises(InputError, match=message):
        build_engine(MODELS[name].write(tmp_path / "m.onnx"), batch=batch)


def test_a_stored_detector_keeps_its_frames_and_its_version():
    path = REPOSITORY / "tests/released/cdd8146/detector.onnx"
    description = detector.read(path)
    ranges, frames = frame_profile.plan(path, description, {})
    assert ranges == {"frame": frames} and frames == description.frame_shapes()
    recorded = detector.for_record(path)
    assert recorded["version"] == 1 and detector.parse(recorded, path) == description
