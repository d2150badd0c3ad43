"""`Detector`, on the fakes, on the GPU and on the CPU."""

import json
import shlex
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from tests.device import quarters
from tests.device.models import MODELS
from trt_deform import Detector, EngineError, InputError, SetupError
from trt_deform.formats import engine_file
from trt_deform.runtime import memory
from trt_deform.system import driver


def red(height=32, width=48, value=255):
    return np.full((height, width, 3), (value, 0, 0), np.uint8)


def check(found, height=32, width=48, brightness=1.0):
    expected = np.array([[1, 1, 4, 3], [4, 4, 7, 8], [0, 5, 2, 7]]) * ([width / 8, height / 8] * 2)
    np.testing.assert_allclose(found.boxes, expected, rtol=1e-5)
    np.testing.assert_allclose(found.scores, brightness * np.array([0.9, 0.5, 0.1]), rtol=1e-5)
    assert (found.labels.tolist(), found.boxes.dtype) == ([1, 0, 1], np.float32)


def test_frames_of_any_size(engine_of):
    with Detector(engine_of("detector")) as detector:
        first = detector(red())
        for size in ((1080, 1920), (1920, 1080), (2160, 3840), (17, 301)):
            check(detector(red(*size, 51)), *size, 0.2)
    check(first)
    assert (len(first), first.names) == (3, ["traffic light", "cat", "traffic light"])
    with pytest.raises(EngineError, match="closed"):
        detector(red())


@pytest.mark.parametrize("name", ["detector", "float_detector"])
def test_frames_as_users_have_them(engine_of, name):
    image = pytest.importorskip("PIL.Image").fromarray(red())
    with Detector(engine_of(name)) as detector:
        for frame in (
            red()[None],
            red()[..., 0],
            np.dstack([red(), red()[..., 1]]),
            red(64, 96)[::2, ::-2],
            np.ascontiguousarray(red()[..., ::-1])[..., ::-1],
            image,
            image.convert("P"),
        ):
            check(detector(frame))


def test_a_threshold_and_a_bgr_detector(engine_of):
    with Detector(engine_of("small_detector"), threshold=0.4) as detector:
        assert (detector.frame_order, detector.classes) == ("bgr", ("cat", "traffic light"))
        assert detector(red()[..., ::-1]).labels.tolist() == [1, 0]
        assert len(detector(pytest.importorskip("PIL.Image").fromarray(red()))) == 2
        nothing = detector(red())
    assert (nothing.boxes.shape, nothing.names) == ((0, 4), [])


def test_frames_on_the_gpu(engine_of):
    with Detector(engine_of("small_detector")) as detector:

        def upload(array):
            return detector.engine.to_device("frame", array[..., ::-1])

        frame = upload(red())
        check(detector(frame))
        check(detector(upload(red()[None])))
        layout = {**frame.__cuda_array_interface__, "strides": (144, 3, 1)}
        check(detector(SimpleNamespace(__cuda_array_interface__=layout)))
        with pytest.raises(InputError, match="not contiguous"):
            detector(SimpleNamespace(__cuda_array_interface__={**layout, "shape": (32, 24, 3)}))
        with pytest.raises(InputError, match="colours on the last axis"):
            detector(upload(red().transpose(2, 0, 1)))
        with pytest.raises(InputError, match="takes 1x16x16x3 to 1x64x96x3") as refusal:
            detector(upload(red(96, 64)))
    words = shlex.split(refusal.value.remedy.split("`")[1])
    assert words[2].endswith("small_detector.onnx")
    assert words[3:] == ["--min-shapes", "1x16x16x3", "--max-shapes", "1x96x96x3"]


def test_host_frames_out_of_range_are_resized(fake_engine, caplog):
    pytest.importorskip("PIL")
    with Detector(fake_engine("small_detector")) as detector:
        for size in ((96, 64), (301, 997), (3, 5)):
            check(detector(red(*size)[..., ::-1]), *size)
        with pytest.raises(InputError, match="--max-shapes 1x64x900x3"):  # a letterbox would differ
            detector(red(20, 900))
    assert caplog.text.count("resized on the CPU") == 1
    with Detector(fake_engine("float_detector")) as detector:
        check(detector(red(20, 900)), 20, 900)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (red() / 255, "holds float64"),
        (red().astype(np.uint16), "holds uint16"),
        (None, "is NoneType"),
        ("photo.jpg", "is str"),
        (red().transpose(2, 0, 1), "3x32x48"),
        (np.stack([red(), red()]), "2x32x48x3"),
        (red(0), "0x48x3"),
    ],
)
def test_what_is_no_frame(fake_engine, frame, message):
    with Detector(fake_engine("detector")) as detector, pytest.raises(InputError, match=message):
        detector(frame)


def test_what_is_no_detector(fake_engine):
    engine = fake_engine("image")
    for path in (engine, engine.with_suffix(".onnx")):
        with pytest.raises(InputError, match="not a whole detector"):
            Detector(path)
    with pytest.raises(InputError, match="not a threshold"):
        Detector(engine, threshold=30)


def test_an_engine_without_its_description(fake_engine):
    path = fake_engine("detector")
    side = engine_file.record_path(path)
    stored = json.loads(side.read_text())
    side.write_text(json.dumps({**stored, "detector": {**stored["detector"], "version": 9}}))
    with pytest.raises(InputError, match="version 9"):
        Detector(path)
    del stored["detector"]
    side.write_text(json.dumps(stored))
    for _ in ("no key", "no file"):
        with pytest.raises(InputError, match="takes RGB or BGR"):
            Detector(path)
        with Detector(path, frame_order="bgr") as detector:
            assert (detector(red()).names, detector.frame_order) == (["1", "0", "1"], "bgr")
        side.unlink(missing_ok=True)
    with pytest.raises(InputError, match="takes bgr frames, not rgb"):
        Detector(fake_engine("small_detector"), frame_order="rgb")


def test_a_float_frame_that_is_scaled_already(fake_engine):
    with Detector(fake_engine("float_detector")) as detector:
        check(detector(red(value=1).astype("f4")), brightness=1 / 255)
        for values in (red(value=200) / 255, red() / 64 - 2, red() * np.nan):
            with pytest.raises(InputError, match="not from 0 to 255"):
                detector(values.astype("f4"))


def test_an_onnx_file_runs_on_the_cpu(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    for name in ("detector", "float_detector"):
        path = MODELS[name].write(tmp_path / "m.onnx")
        with Detector(path) as detector:
            check(detector(red(40, 56, 51)), 40, 56, 0.2)
    with pytest.raises(EngineError, match="closed"):
        detector(red())
    monkeypatch.setitem(sys.modules, "trt_deform_export.graph.ir.storage", None)
    with pytest.raises(SetupError, match=r"\[graph\]"):
        Detector(path)


@pytest.mark.parametrize("place", ["host", "gpu"])
def test_a_steady_loop_allocates_nothing(engine_of, place):
    with Detector(engine_of("detector")) as detector:
        frame = red(1080, 1920)
        frame = frame if place == "host" else detector.engine.to_device("frame", frame)

        def state():
            with driver.primary_context(0):
                return memory.gpu(0).allocations, driver.free_memory()

        for _ in range(4):
            detector(frame)
        before = state()
        for _ in range(10):
            check(detector(frame), 1080, 1920)
        assert state() == before
        assert detector.engine.replaying


@pytest.mark.gpu
def test_cpu_time_beyond_the_copy_and_the_wait(real_engine, monkeypatch, record_property):
    excluded, rest = [], []

    def timed(function):
        def call(*arguments, **options):
            start = time.perf_counter()
            function(*arguments, **options)
            excluded.append(time.perf_counter() - start)

        return call

    with Detector(real_engine("packed")) as detector:
        monkeypatch.setattr(np, "copyto", timed(np.copyto))
        monkeypatch.setattr(driver, "synchronize", timed(driver.synchronize))
        frame = quarters.picture(1080, 1920)
        for _ in range(300):
            excluded.clear()
            start = time.perf_counter()
            found = detector(frame)
            rest.append(time.perf_counter() - start - sum(excluded))
            assert len(excluded) == 3  # the frame, its layout and the wait
    quarters.check(found, 1080, 1920)
    record_property("CPU microseconds for a 1920x1080 frame", round(1e6 * np.median(rest)))
    assert np.median(rest) < 1e-3
