"""What comes with a box, from `Detector` and the commands: on the fakes, the GPU and the CPU."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref
from types import SimpleNamespace

import numpy as np
import pytest

from tests.device import quarters
from tests.device.models import MODELS
from trt_deform import Detector, Frame, InputError, SetupError, VerificationError, verify
from trt_deform.cli import main
from trt_deform.detection import drawing
from trt_deform.formats import engine_file, examples
from trt_deform.library import backend
from trt_deform.runtime import masks, memory
from trt_deform.system import driver

MODEL = MODELS["with_masks"]
#: The last quarter's masks are empty, and so are left out.
ROWS = 9


@pytest.fixture
def fake_path(fake_engine, fake_gpu, emulated):
    """The fakes, with the real kernels on the CPU, which run only once their stream does."""

    def queued(call, stream):
        copy = type(call._obj).from_buffer_copy(call._obj)
        work = lambda: emulated.check(emulated.dll.td_masks(byref(copy), None))  # noqa: E731
        return fake_gpu.enqueue(stream.value, work)

    library = backend.load_plugins(0)
    library.check, library.path = emulated.check, "old.so"
    workspace = emulated.dll.td_masks_workspace
    library.dll = SimpleNamespace(td_masks=queued, td_masks_workspace=workspace)
    return fake_engine("with_masks")


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def path(request):
    if request.param == "fake":
        return request.getfixturevalue("fake_path")
    return request.getfixturevalue("real_engine")("with_masks")


def mask_overlaps(first, second):
    """The IoU of each pair, from bool [n, H, W]. Two empty masks have 1."""
    both, either = (x.sum((1, 2)) for x in (first & second, first | second))
    return np.where(either > 0, both / np.maximum(either, 1), 1)


def check(found, height=32, width=48, rows=ROWS):
    """Between the quarters' centres, a logit goes linearly; a mask ends with its quarter."""
    assert len(found) == rows and found.masks.shape == (rows, height, width)
    queries = (found.boxes[:, :2] > 1) @ [1, 2]
    y, x = ((np.arange(side) + 0.5) / side for side in (height, width))
    down, across = ([np.interp(at, [0.25, 0.75], ends) for ends in np.eye(2)] for at in (y, x))
    table, colours = MODEL.constants["mask_coefficients_table"][queries], quarters.colours() / 255
    wanted = np.einsum("nc,ijc,iy,jx->nyx", table, colours, down, across, optimize=True) > -0.01
    wanted &= 2 * (y[:, None] > 0.5) + (x > 0.5) == queries[:, None, None]
    assert found.masks.dtype == bool and mask_overlaps(found.masks, wanted).min(initial=1) > 0.98
    np.testing.assert_allclose(found.keypoints[..., :2].reshape(-1, 4), found.boxes, rtol=1e-6)
    np.testing.assert_array_equal(found.keypoints[..., 2].T, [found.scores] * 2)
    np.testing.assert_array_equal(found.embeddings, MODEL.constants["embeddings_table"][queries])
    assert found.extras["depth"].tolist() == (10 * queries + 10).tolist()


def test_a_frame_and_one_of_its_masks(path):
    with Detector(path) as detector:
        found = detector(quarters.picture())
    check(found)
    assert len({mask.sum() for mask in found.masks}) > 1
    place, pixels = found.mask_window(2)
    assert pixels.sum() == found.masks[2].sum() and pixels.size <= 16 * 24
    assert np.array_equal(found.masks[2][place], pixels)
    assert np.array_equal(found.mask(-1), found.masks[-1])
    check(pickle.loads(pickle.dumps(found)))


def test_a_batch_of_mixed_sizes_on_the_host_and_the_gpu(path):
    sizes = [(32, 48), (64, 34), (18, 96), (40, 40), (32, 48)]
    with Detector(path) as detector:
        frames = [quarters.picture(*size) for size in sizes]
        frames[1] = detector.engine.to_device("frame", frames[1])
        frames[2] = Frame(frames[2][..., ::-1], "bgr")
        for found, size in zip(detector(frames), sizes):
            check(found, *size)
        check(detector(frames[1]), *sizes[1])


def test_a_frame_that_is_first_resized_gets_masks_and_keypoints_in_its_own_pixels(path):
    pytest.importorskip("PIL")
    with Detector(path) as detector:
        check(detector(quarters.picture(128, 192)), 128, 192)


def test_only_kept_rows_get_masks_and_prototypes_stay_on_the_gpu(path, monkeypatch):
    frame, sizes, copy = quarters.picture(), [], driver.copy
    with Detector(path) as detector:
        everything = detector(frame)
        detector.threshold = float(everything.scores[2])
        monkeypatch.setattr(driver, "copy", lambda *args: (sizes.append(args[2]), copy(*args)))
        check(detector(frame), rows=3)
        # The frame and its layout; the boxes, scores, labels and count; and the three extras.
        assert sorted(sizes) == sorted([frame.size, 20, 192, 48, 48, 4, 288, 240, 48])
        detector.threshold = 1
        check(detector(frame), rows=0)
        detector.threshold, detector.with_masks = 0, False
        plain = detector(frame)
    assert (plain.masks, len(plain), plain.keypoints.shape) == (None, 12, (12, 2, 3))
    with pytest.raises(InputError, match="no masks"):
        plain.mask(0)


def test_a_detector_of_boxes_has_none_of_them(fake_engine):
    with Detector(fake_engine("packed")) as detector:
        found = detector(quarters.picture())
    assert (found.masks, found.keypoints, found.embeddings) == (None, None, None)
    assert (found.extras, found.coco_fields(0)) == ({}, {})


def test_room_grows_and_then_a_loop_allocates_nothing(path, monkeypatch):
    monkeypatch.setattr(masks, "_FIRST_MASKS", 2)
    monkeypatch.setattr(masks, "_FIRST_WORDS", 32)
    with Detector(path) as detector:
        for found in detector([quarters.picture()] * 2):
            check(found)
        detector(quarters.picture())
        before = memory.gpu(0).allocations
        for _ in range(2):
            check(detector(quarters.picture()))
        assert memory.gpu(0).allocations == before and detector.engine.replaying
        monkeypatch.setattr(masks, "MAX_BYTES", 100)
        with pytest.raises(InputError, match="12 masks of a frame of 64x96"):
            detector(quarters.picture(64, 96))


def test_large_masks_are_lent_and_stay_right(path, monkeypatch):
    monkeypatch.setattr(masks, "_MOST_COPIED", 0)
    sizes = [(32, 48), (20, 64), (40, 40), (64, 18)]
    with Detector(path) as detector:
        held = [detector(quarters.picture(*size)) for size in sizes]
        assert [found._packed.words.flags.owndata for found in held] == [False, False, True, True]
        del held[0]
        before = memory.gpu(0).allocations
        held.insert(0, detector(quarters.picture()))
        assert memory.gpu(0).allocations == before and not held[0]._packed.words.flags.owndata
    for found, size in zip(held, sizes):
        check(found, *size)
    masks._end_loans()  # as before a fork
    assert all(found._packed.words.flags.owndata for found in held)


def test_threads_get_their_own_masks(path):
    sizes = [(32, 48), (20, 64), (40, 40)]
    with Detector(path) as detector, ThreadPoolExecutor(3) as pool:
        each = list(pool.map(lambda size: detector(quarters.picture(*size)), sizes))
    for found, size in zip(each, sizes):
        check(found, *size)


def test_the_onnx_file_gives_the_same_on_the_cpu(tmp_path):
    pytest.importorskip("onnxruntime")
    sizes = [(32, 48), (64, 34), (128, 192)]
    with Detector(MODEL.write(tmp_path / "m.onnx")) as detector:
        for found, size in zip(detector([quarters.picture(*size) for size in sizes]), sizes):
            check(found, *size)
        detector.threshold = 1
        check(detector(quarters.picture()), rows=0)


def test_what_cannot_make_masks_is_refused(fake_path):
    del backend.load_plugins(0).dll.td_masks
    with Detector(fake_path) as detector, pytest.raises(SetupError, match="earlier release"):
        detector(quarters.picture())
    engine_file.record_path(fake_path).unlink()
    with pytest.raises(InputError, match=r"how .* makes its masks"):
        Detector(fake_path, frame_order="rgb")


def test_run_draws_them_and_writes_them_as_coco_does(fake_path, tmp_path):
    path = fake_path
    image, coco = pytest.importorskip("PIL.Image"), pytest.importorskip("pycocotools.coco")
    frame = quarters.picture(64, 96)
    image.fromarray(frame).save(tmp_path / "a.png")
    assert main(["run", str(path), str(tmp_path / "a.png"), "-o", str(tmp_path / "out")]) == 0
    with Detector(path, threshold=0.3) as detector:
        found = detector(frame)
    saved = coco.COCO(tmp_path / "out/detections.json")
    notes = saved.dataset["annotations"]
    assert len(notes) == len(found) > 3
    assert np.array_equal([saved.annToMask(note) for note in notes], found.masks)
    assert [note["area"] for note in notes] == found.masks.sum((1, 2)).tolist()
    points = np.reshape([note["keypoints"] for note in notes], (-1, 2, 3))
    np.testing.assert_allclose(points, found.keypoints, atol=1e-3)
    assert [note["extras"]["embeddings"] for note in notes] == found.embeddings.tolist()
    drawn = np.asarray(image.open(tmp_path / "out/a.png"))
    assert np.array_equal(drawn, drawing.draw(frame, found))


@pytest.mark.slow
def test_bench_times_the_masks(path, capsys):
    assert main(["bench", str(path), "--runs", "1", "--shapes", "1x16x16x3", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["latency_us"]["frames_to_masks"]["median"] > 0
    assert report["masks"]["threshold"] == 0.3 and report["masks"]["count"] > 0


@pytest.mark.parametrize("name", ["mask_coefficients", "keypoints", "embeddings", "depth"])
def test_verify_fails_on_wrong_ones(path, tmp_path, name):
    onnx = MODEL.write(tmp_path / "m.onnx")
    cases = [MODEL.frame_case([quarters.picture(seed=seed)]) for seed in range(2)]
    examples.save(onnx, examples.Examples(cases))
    assert name.replace("_coefficients", "s") in str(verify(onnx, path))
    cases[1].outputs[name][0, 0] *= -1
    examples.save(onnx, examples.Examples(cases))
    with pytest.raises(VerificationError, match=f"FAILED {name[:4]}"):
        verify(onnx, path)
