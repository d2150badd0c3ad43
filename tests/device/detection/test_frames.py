"""`Frame`, and `Detector` on batches: on the fakes, on the GPU and on the CPU."""

import mmap
import shlex
from itertools import product

import numpy as np
import pytest

from tests.device.models import MODELS
from tests.device.quarters import check, colours, nv12, on_gpu, picture
from trt_deform import Detector, Engine, EngineError, Frame, InputError
from trt_deform.cli import main
from trt_deform.formats import engine_file
from trt_deform.runtime import memory
from trt_deform.system import driver

NV12 = ["nv12-bt601", "nv12-bt601-full", "nv12-bt709", "nv12-bt709-full"]


def padded(planes, pitch, gap=0):
    """Flat bytes with noise in the padding, and none after the last pixel."""
    starts = [0, pitch * len(planes[0]) + gap]
    data = np.random.default_rng(0).integers(256, size=2 * starts[1], dtype="u1")
    for start, plane in zip(starts, planes):
        for row, values in enumerate(plane.reshape(len(plane), -1)):
            end = start + row * pitch + len(values)
            data[end - len(values) : end] = values
    return data[:end]


def every_form(place=lambda base, view=None: base if view is None else view):
    """Frames of 32x48 and near it, each with `check`'s arguments. `place` may move an array."""
    rgb, size = picture(), {"size": (32, 48)}
    bgr, noise = rgb[..., ::-1].copy(), np.full((32, 48, 1), 7, "u1")
    rgba, bgra, abgr = np.dstack([rgb, noise]), np.dstack([bgr, noise]), np.dstack([noise, bgr])
    wide = np.pad(rgb, [(3, 2), (5, 1), (0, 0)])
    for frame in (
        Frame(place(rgb), "rgb"),
        Frame(place(bgr), "bgr"),
        Frame(place(rgba), "rgba"),
        Frame(place(bgra), "bgra"),
        Frame(place(bgr, bgr[..., ::-1]), "rgb"),
        Frame(place(rgba, rgba[..., :3]), "rgb"),
        Frame(place(rgba, rgba[..., 2::-1]), "bgr"),
        Frame(place(abgr, abgr[..., ::-1]), "rgba"),
        Frame(place(abgr, abgr[..., 1:]), "bgr"),
        Frame(place(wide, wide[3:-2, 5:-1]), "rgb"),
        Frame(place(rgb.ravel()), "rgb", **size),
        Frame(place(padded([bgra], 203)), "bgra", **size, pitch=203),
    ):
        yield frame, {}
    yield Frame(place(rgb[..., 1].copy()), "grey"), {"expected": colours()[..., [1, 1, 1]]}
    for name in NV12:
        luma, chroma, expected = nv12(name)
        yield Frame(place(np.vstack([luma, chroma])), name), {"expected": expected}
    *planes, expected = nv12(name, 33, 47)
    frame = Frame(place(padded(planes, 50, 77)), name, size=(33, 47), pitch=50, chroma=1727)
    yield frame, {"height": 33, "width": 47, "expected": expected}


def check_all(detector, forms):
    frames, arguments = zip(*forms)
    together = detector(frames)
    assert len(together) == len(frames)
    for frame, found, expected in zip(frames, together, arguments):
        check(found, **expected)
        assert np.array_equal(detector(frame).scores, found.scores)


@pytest.mark.parametrize("name", ["packed", "packed_single", "packed_fixed", "float_batch"])
def test_every_format_alone_and_in_a_list(engine_of, name):
    with Detector(engine_of(name)) as detector:
        assert detector.batch == MODELS[name].batch
        check_all(detector, every_form())
        assert detector([]) == []


@pytest.mark.parametrize(("name", "mapped"), [*product(["packed", "packed_fixed"], [False, True])])
def test_every_format_on_the_gpu_and_mixed_with_the_host(engine_of, name, mapped):
    with Detector(engine_of(name), mapped=mapped) as detector:
        forms = list(every_form(lambda *arrays: on_gpu(detector.engine, *arrays)))
        check_all(detector, forms)
        check_all(detector, [form for pair in zip(forms, every_form()) for form in pair])
        rgb = picture()
        for view in (rgb[:, ::2], rgb[::-1], rgb.transpose(1, 0, 2)):
            with pytest.raises(InputError, match="not contiguous"):
                detector(on_gpu(detector.engine, rgb, view))


@pytest.mark.parametrize("name", ["packed", "packed_fixed", "float_batch"])
def test_an_onnx_file_does_the_same(tmp_path, name):
    pytest.importorskip("onnxruntime")
    with Detector(MODELS[name].write(tmp_path / "m.onnx")) as detector:
        check_all(detector, every_form())


def test_the_check_tells_formats_and_frames_apart(fake_engine):
    luma, chroma, expected = nv12(NV12[0])
    with Detector(fake_engine("packed")) as detector:
        for found, arguments in [
            (detector(Frame(picture(), "bgr")), {}),
            (detector(picture(seed=1)), {}),
            (detector(picture(33, 48)), {}),
            *(
                (detector(Frame(np.vstack([luma, chroma]), n)), {"expected": expected})
                for n in NV12[1:]
            ),
        ]:
            with pytest.raises(AssertionError):
                check(found, **arguments)


def test_plain_arrays_have_the_detectors_order(engine_of):
    bgr = picture()[..., ::-1].copy()
    with Detector(engine_of("packed_single")) as detector:
        for frame in (
            bgr[None],
            np.dstack([bgr, bgr[..., 0]]),
            bgr.repeat(2, 1)[:, ::2],
            bgr[::-1].copy()[::-1],
            np.asfortranarray(bgr),
            detector.engine.to_device("frame", bgr),
            pytest.importorskip("PIL.Image").fromarray(picture()),
        ):
            check(detector(frame))
        check(detector(bgr[..., 0]), expected=colours()[..., [2, 2, 2]])


def test_any_buffer_is_read_as_it_is_at_the_call(fake_engine):
    data = mmap.mmap(-1, picture().size)
    frame = Frame(data, "rgb", size=(32, 48))
    with Detector(fake_engine("packed")) as detector:
        for seed in (1, 2):
            data[:] = picture(seed=seed).tobytes()
            for each in (
                frame,
                *(Frame(kind(data), "rgb", size=(32, 48)) for kind in (bytes, bytearray)),
            ):
                check(detector(each), seed=seed)
        del frame, each
        data.close()  # it would refuse if the detector had kept a view


@pytest.mark.parametrize(
    ("name", "batches"),
    [("packed", [4, 3]), ("packed_fixed", [3, 3, 3]), ("float_batch", [4, 1, 2])],
)
def test_a_list_is_cut_into_the_engines_batches(fake_engine, monkeypatch, name, batches):
    seen, compute = [], MODELS[name].compute
    monkeypatch.setattr(
        MODELS[name],
        "compute",
        lambda **inputs: seen.append(len(inputs["frame"])) or compute(**inputs),
    )
    sizes = [(32, 48), (20, 30), (32, 48), (32, 48), (20, 30), (32, 48), (32, 48)]
    with Detector(fake_engine(name)) as detector:
        found = detector([picture(*size, seed) for seed, size in enumerate(sizes)])
    for seed, size in enumerate(sizes):
        check(found[seed], *size, seed)
    assert seen == batches


@pytest.fixture
def copies(monkeypatch):
    """The sizes of the CPU's copies and of the driver's, but for layouts and results."""
    seen = {"cpu": [], "driver": []}
    copyto, copy = np.copyto, driver.copy

    def on_cpu(target, source, **options):
        if target.nbytes > 1000:
            seen["cpu"].append(target.nbytes)
            assert source.strides[-1] == 1, "the CPU rearranges bytes"
        copyto(target, source, **options)

    def by_driver(target, source, size, stream):
        seen["driver"] += [size] * (size > 1000)
        copy(target, source, size, stream)

    monkeypatch.setattr(np, "copyto", on_cpu)
    monkeypatch.setattr(driver, "copy", by_driver)
    return seen


@pytest.mark.parametrize("integrated", [False, True])
def test_a_host_frame_is_copied_once_and_no_further(fake_gpu, fake_engine, copies, integrated):
    fake_gpu.integrated = integrated
    with Detector(fake_engine("packed")) as detector:
        assert ("frame" in detector.engine.mapped) == integrated
        assert "frame_layout" not in detector.engine.mapped
        detector([picture(200, 304), picture()[..., ::-1]])
        detector([picture()[:, 8:], picture()[..., 0].copy()])
        assert max(size.size for size, _ in fake_gpu.allocations.values()) == 2 * 200 * 304 * 3
    sizes = [200 * 304 * 3, 32 * 48 * 3, 32 * 40 * 3, 32 * 48]
    assert copies == {"cpu": sizes, "driver": [] if integrated else sizes}


def test_one_gpu_frame_is_read_in_place_and_several_are_gathered(engine_of, copies):
    with Detector(engine_of("packed")) as detector:
        shifted = np.append(np.uint8(0), picture())
        frames = [on_gpu(detector.engine, picture(*size)) for size in ((32, 48), (33, 47))]
        frames.append(on_gpu(detector.engine, shifted, shifted[1:].reshape(32, 48, 3)))
        for given, expected in [
            (frames[0], []),
            (frames[1], [33 * 47 * 3]),  # its last word is not all the caller's
            (frames[2], [32 * 48 * 3]),
            (frames[:2], [32 * 48 * 3, 33 * 47 * 3]),
        ]:
            copies["driver"].clear()
            detector(given)
            assert copies == {"cpu": [], "driver": expected}


def test_a_gathered_frame_waits_for_the_stream_that_fills_it(fake_gpu, fake_engine):
    with Detector(fake_engine("packed")) as detector:
        target, source = (on_gpu(detector.engine, picture(seed=seed)) for seed in (0, 1))
        frame, (to, start) = (
            Frame(target, "rgb"),
            (x.owner.layout["data"][0] for x in (target, source)),
        )
        with driver.primary_context(0):
            driver.copy(to, start, picture().size, 77)
        target.__cuda_array_interface__["stream"] = 77
        check(detector([picture(), frame])[1], seed=1)


def test_changing_sizes_and_formats_keep_the_graph_and_the_buffers(engine_of):
    with Detector(engine_of("packed")) as detector:
        for _ in range(3):
            detector([picture(100, 150), picture()])
        before = memory.gpu(0).allocations
        for seed, (frame, expected) in enumerate(every_form()):
            found = detector([picture(20 + seed, 90, seed), frame])
            check(found[0], 20 + seed, 90, seed)
            check(found[1], **expected)
            assert detector.engine.replaying
        assert memory.gpu(0).allocations == before


def test_any_frame_whose_bytes_fit(engine_of, caplog):
    with Detector(engine_of("packed_fixed")) as detector:
        for size in ((96, 64), (4, 2048), (2048, 4), (4, 4)):
            check(detector(picture(*size)), *size)
        assert "resized" not in caplog.text
        with pytest.raises(InputError, match="takes up to 24,576 bytes") as refusal:
            detector(on_gpu(detector.engine, picture(100, 90)))
        assert shlex.split(refusal.value.remedy.split("`")[1])[3:] == ["--max-shapes", "3x100x90x3"]
        with pytest.raises(InputError, match="no side may exceed 16384"):
            detector(np.zeros((1, 16385), "u1"))
        pytest.importorskip("PIL")
        luma, chroma, expected = nv12(NV12[2], 300, 200)
        found = detector([picture(301, 997), Frame(np.vstack([luma, chroma]), NV12[2])])
    check(found[0], 301, 997)
    check(found[1], 300, 200, expected=expected, levels=0.51)
    assert caplog.text.count("resized on the CPU") == 1


@pytest.mark.gpu
def test_full_size_frames(real_engine):
    luma, chroma, expected = nv12(NV12[2], 1080, 1920)
    data = padded([luma, chroma], 2048, 8 * 2048)
    frame = Frame(data, NV12[2], size=(1080, 1920), pitch=2048, chroma=2048 * 1088)
    with Detector(real_engine("packed")) as detector:
        found = detector([frame, picture(3840, 2160), picture(4, 16384)])
    check(found[0], 1080, 1920, expected=expected)
    check(found[1], 3840, 2160)
    check(found[2], 4, 16384)


def test_a_detector_of_version_1_converts_on_the_host(fake_engine):
    luma, chroma, expected = nv12(NV12[2])
    frames = [Frame(np.vstack([luma, chroma]), NV12[2]), Frame(picture(), "rgb")]
    with Detector(fake_engine("small_detector")) as detector:
        reds = [255 * found.scores[0] / 0.9 for found in detector(frames)]
        with pytest.raises(InputError, match=r"is uint8 rgb, .* only contiguous uint8 bgr"):
            detector(Frame(on_gpu(detector.engine, picture()), "rgb"))
    np.testing.assert_allclose(
        reds, [expected[..., 0].max().round(), colours()[..., 0].max()], 1e-5
    )


def test_float_frames_on_the_gpu(engine_of):
    with Detector(engine_of("float_batch")) as detector:
        frames = [detector.engine.to_device("frame", picture(seed=seed)) for seed in range(3)]
        for seed, found in enumerate(detector([*frames[:2], picture(seed=2)])):
            check(found, seed=seed)
        check(detector(frames[2]), seed=2)


def test_without_the_side_file(fake_engine):
    path = fake_engine("packed")
    engine_file.record_path(path).unlink()
    with Detector(path, frame_order="bgr") as detector:
        for found in detector([picture()[..., ::-1].copy(), Frame(picture(), "rgb")]):
            check(found)


_BYTES = bytes(48 * 48)


@pytest.mark.parametrize(
    ("data", "format", "options", "message"),
    [
        (picture(), "nv12", {}, "not a pixel format"),
        (picture(), "rgba", {}, "expected height x width x 4"),
        (picture(), NV12[0], {}, "32x48x3; expected .height"),
        (np.zeros((32, 48), "u1"), NV12[0], {}, "an even height"),
        (picture() / 255, "rgb", {}, "holds float64"),
        (picture() / 255, "rgb", {"size": (32, 48)}, "holds float64"),
        ("frame.yuv", NV12[0], {"size": (32, 48)}, "is str"),
        (_BYTES, "grey", {}, "give size"),
        (picture(), "rgb", {"pitch": 144}, "`size` is not given"),
        (picture()[:, ::2], "rgb", {"size": (32, 24)}, "not contiguous"),
        (_BYTES, "grey", {"size": (48.0, 48)}, "whole numbers"),
        (_BYTES, "grey", {"size": (0, 48)}, "above 0"),
        (_BYTES, "rgb", {"size": (16, 48), "pitch": 48}, "less than the 144 bytes"),
        (_BYTES, "grey", {"size": (48, 48), "chroma": 9}, "Only NV12"),
        (_BYTES, NV12[0], {"size": (32, 48), "chroma": 32}, "before the end"),
        (_BYTES[1:], NV12[0], {"size": (32, 48)}, "has 2,303 bytes, .* take 2,304"),
        (_BYTES, NV12[0], {"size": (32, 46)}, "from one row to the next"),
        (_BYTES, NV12[0], {"size": (30, 48), "pitch": 48}, "where the chroma starts"),
    ],
)
def test_a_wrong_layout_is_refused(data, format, options, message):
    with pytest.raises(InputError, match=message):
        Frame(data, format, **options)


def test_a_refusal_names_its_frame(fake_engine, monkeypatch):
    with Detector(fake_engine("packed")) as detector:
        with pytest.raises(InputError, match="Frame 1 of the list: The frame holds float32"):
            detector([picture(), picture().astype("f4")])
        compute = MODELS["packed"].compute
        monkeypatch.setattr(  # an engine that reads less of a frame than it says
            MODELS["packed"], "compute", lambda frame, **rest: compute(frame[:, :500], **rest)
        )
        with pytest.raises(EngineError, match=r"refused the frame with the Layout\(height=32"):
            detector([picture(8, 8), picture()])


def test_a_picture_is_no_tensor(fake_engine, tmp_path, capsys):
    path, layout = fake_engine("packed"), np.int32([[32, 48, 0, 144, 0]])
    with Engine(path) as engine:
        for inputs in (
            [picture()[None]],
            [picture()[None].astype("f4")],
            [picture().reshape(1, -1), layout],
            [engine.to_device("frame", picture()), layout],
        ):
            with pytest.raises(InputError, match="does not take a picture"):
                engine(*inputs)
    np.save(tmp_path / "a.npy", picture()[None])
    pytest.importorskip("PIL.Image").fromarray(picture()).save(tmp_path / "a.png")
    for words in ([f"frame={tmp_path}/a.npy"], [f"{tmp_path}/a.png", "-o", f"{tmp_path}/out.npz"]):
        assert main(["run", str(path), *words]) == 1
        assert "does not take a picture" in capsys.readouterr().err
    np.savez(tmp_path / "raw.npz", frame=picture().reshape(1, -1).view("i4"), frame_layout=layout)
    assert main(["run", str(path), str(tmp_path / "raw.npz")]) == 0
    assert "count: 1x1 int32, from 12 to 12" in capsys.readouterr().out
