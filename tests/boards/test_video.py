"""jetson/video.py with a real GStreamer, and with PyAV and OpenCV where it has none."""

import importlib
import json
import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from tests.device import clips, onnx_writer
from tests.device.conftest import fake_engine, fake_gpu  # noqa: F401
from tests.device.models import MODELS
from tests.device.onnx_writer import node
from tools import installers, toolchains
from trt_deform import Detector, Error
from trt_deform.formats import videos
from trt_deform.operators.frame import PIXEL_FORMATS

from .shell import JETSON

# ruff: noqa: F811

ORANGE, TEAL = (230, 120, 20), (10, 160, 200)


@pytest.fixture
def video(monkeypatch):
    """The example's module."""
    pytest.importorskip("cv2")
    monkeypatch.syspath_prepend(JETSON)
    return importlib.import_module("video")


@pytest.fixture
def gst(video, tmp_path, monkeypatch):
    if not importlib.util.find_spec("gi"):
        try:
            (tmp_path / "gi").symlink_to(toolchains.gstreamer())
        except installers.MissingToolError as error:
            pytest.skip(str(error))
        monkeypatch.syspath_prepend(tmp_path)
    try:
        return video.sources.gstreamer.bindings()
    except Error as error:
        pytest.skip(error.cause)


@pytest.fixture(params=["gstreamer", "pyav"])
def either(request, video, monkeypatch):
    """Runs a test with GStreamer, and with its bindings missing."""
    if request.param == "gstreamer":
        request.getfixturevalue("gst")
    else:
        video.sources.gstreamer.bindings.cache_clear()
        monkeypatch.setitem(sys.modules, "gi", None)
    return request.param


@pytest.fixture(scope="module")
def colour_meter(tmp_path_factory):
    """Arguments for a packed detector on the CPU, whose scores are the mean red, green and blue."""
    rewrite, folder = (
        pytest.importorskip("trt_deform_export.graph").rewrite,
        tmp_path_factory.mktemp("meter"),
    )
    nodes = [
        node("ReduceMean", ["image"], ["colour"], axes=[2, 3], keepdims=0),
        node("Unsqueeze", ["colour", "one"], ["row"]),
        node("Mul", ["row", "eye"], ["logits"]),
        node("MatMul", ["logits", "zeros"], ["nothing"]),
        node("Add", ["nothing", "box"], ["pred_boxes"]),
    ]
    constants = {
        "one": np.int64([1]),
        "eye": np.eye(3, dtype="f4"),
        "zeros": np.zeros((3, 4), "f4"),
        "box": np.full(4, 0.5, "f4"),
    }
    outputs = {"logits": ("float32", ("n", 3, 3)), "pred_boxes": ("float32", ("n", 3, 4))}
    inputs = {"image": ("float32", ("n", 3, 8, 8))}
    (folder / "bare.onnx").write_bytes(onnx_writer.model(nodes, inputs, outputs, constants))
    settings = {"mean": 0, "std": 1, "resize": "stretch", "head": "detr"}
    rewrite(folder / "bare.onnx", folder / "m.onnx", detector=settings)
    return ["--threshold=0", str(folder / "m.onnx")]


@pytest.fixture
def calls(monkeypatch):
    """For each call of a detector, its frames with what was found in them."""
    calls, call = [], Detector.__call__

    def recorded(detector, frames):
        each = call(detector, frames)
        calls.append(list(zip(frames, each)))
        return each

    monkeypatch.setattr(Detector, "__call__", recorded)
    return calls


def measured(found):
    return 255 * found.scores[np.argsort(found.labels)]


def pattern(colour=ORANGE, count=1, caps="width=48,height=32", options=""):
    ink = "0xff{:02x}{:02x}{:02x}".format(*colour)
    source = f"videotestsrc pattern=solid-color foreground-color={ink} num-buffers={count}"
    convert = "video/x-raw,format=RGB ! videoconvert"
    return f"{source} {options} ! {convert} ! video/x-raw,format=NV12,{caps}"


def clip(path, *colours, size=(64, 96), codec="mjpeg", **options):
    frames = [np.full((*size, 3), colour, np.uint8) for colour in colours]
    return str(clips.write(path, frames, codec=codec, **options))


def test_each_streams_own_layout_and_colours_reach_the_detector(
    gst, video, colour_meter, calls, monkeypatch
):
    streams = {
        "width=50,height=32,colorimetry=bt601": ("nv12-bt601", 52, 52 * 32),
        "width=45,height=31,colorimetry=bt709": ("nv12-bt709", 48, 48 * 32),
        "width=64,height=18,colorimetry=1:4:0:0": ("nv12-bt601-full", 64, 64 * 18),
        "width=17,height=40,colorimetry=1:3:5:1": ("nv12-bt709-full", 20, 20 * 40),
    }
    to_bgr = video.sources.bgr
    monkeypatch.delattr(video.sources, "bgr")  # nothing is drawn, so nothing is converted
    video.main([*colour_meter, *(pattern(caps=caps) for caps in streams)])
    (batch,) = calls
    for (frame, found), (format, pitch, chroma) in zip(batch, streams.values()):
        assert frame.layout[2:] == (PIXEL_FORMATS.index(format), pitch, chroma)
        # GStreamer's own conversion is in 8 bits. A wrong matrix or range is off by 7 or more.
        np.testing.assert_allclose(measured(found), ORANGE, atol=3)
        assert to_bgr(frame).shape == (*frame.size, 3)
        assert abs(to_bgr(frame)[..., ::-1] - np.array(ORANGE)).max() <= 3
    assert [frame.size for frame, _ in batch] == [(32, 50), (31, 45), (18, 64), (40, 17)]


def test_a_buffers_own_layout_comes_before_the_usual_one(gst, video):
    cv2, gstreamer = pytest.importorskip("cv2"), video.sources.gstreamer
    data = np.random.default_rng(0).integers(16, 236, 900, np.uint8)
    buffer, gst_video = gst.Buffer.new_wrapped(data.tobytes()), gstreamer.bindings("GstVideo")
    nv12 = 0, gst_video.VideoFormat.NV12, 10, 6, 2
    gst_video.buffer_add_video_meta_full(buffer, *nv12, [64, 704, 0, 0], [64, 64, 0, 0])
    caps = gst.Caps.from_string("video/x-raw,format=NV12,width=10,height=6,colorimetry=bt601")
    frame = gstreamer.nv12_of(gst.Sample.new(buffer, caps, None, None))
    tight = data[:896].reshape(-1, 64)[[1, 2, 3, 4, 5, 6, 11, 12, 13], :10]
    wanted = cv2.cvtColor(tight, cv2.COLOR_YUV2BGR_NV12)
    np.testing.assert_allclose(video.sources.bgr(frame), wanted.astype(int), atol=1)


def test_files_keep_in_step_and_end_at_their_own_times(
    either, video, colour_meter, calls, tmp_path, capsys
):
    short = clip(tmp_path / 'a "short" one! 100%.avi', ORANGE, ORANGE, size=(30, 50))
    long = clip(tmp_path / "long.avi", *[TEAL] * 5)
    video.main([*colour_meter, short, long, "--frames", "4", "-o", str(tmp_path / "out.mp4")])
    assert [len(batch) for batch in calls] == [2, 2, 1, 1]
    np.testing.assert_allclose([measured(found) for _, found in calls[0]], [ORANGE, TEAL], atol=4)
    formats = {PIXEL_FORMATS[frame.layout.format] for batch in calls for frame, _ in batch}
    assert formats == {"nv12-bt601-full" if either == "gstreamer" else "rgb"}
    for number, (colour, count) in enumerate([(ORANGE, 2), (TEAL, 4)]):
        frames, times = clips.read(tmp_path / f"out-{number}.mp4")
        np.testing.assert_allclose(times, np.arange(count) / 25)
        np.testing.assert_allclose(frames[-1][-1, 0], colour, atol=8)
    printed = capsys.readouterr()
    assert printed.out.splitlines()[-1].startswith("6 frames, ")
    assert printed.err.count("\n") == (0 if either == "gstreamer" else 2)


def test_a_source_that_fails_ends_no_other(gst, video, colour_meter, calls, tmp_path, capsys):
    failing = f"{pattern(count=9)} ! identity error-after=3"
    with pytest.raises(SystemExit, match=r"Not all of .*error-after=3 was read"):
        video.main([*colour_meter, failing, pattern(TEAL, 5), "-o", str(tmp_path / "out.avi")])
    assert "has failed. Failed after iterations" in capsys.readouterr().err
    assert [len(clips.read(tmp_path / f"out-{number}.avi")[0]) for number in (0, 1)] == [2, 5]


def test_a_stalled_camera_holds_up_neither_the_others_nor_the_end(
    gst, video, colour_meter, monkeypatch, tmp_path
):
    stalled = pattern(count=2, caps="width=16,height=16,framerate=1/600", options="is-live=true")
    heights, threads = [], threading.active_count()

    def draw(pixels, _):
        heights.append(len(pixels))
        if heights.count(32) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(video, "draw", draw)
    start = time.monotonic()
    video.main([*colour_meter, stalled, pattern(count=5), "-o", str(tmp_path / "out.avi")])
    assert sorted(heights) == [16, *[32] * 5] and time.monotonic() - start < 60
    assert len(clips.read(tmp_path / "out-1.avi")[0]) == 4
    assert threading.active_count() == threads


def test_a_slow_reader_gets_a_cameras_newest_frame(gst, video):
    camera = pattern(count=50, caps="width=16,height=16,framerate=200/1", options="is-live=true")
    with closing(video.sources.gstreamer.Stream(camera)) as stream:
        assert stream.is_live and stream.rate == 200
        time.sleep(0.5)
        assert len(list(iter(stream.read, None))) < 40


@pytest.mark.parametrize(("name", "sensor"), [("csi", "0"), ("csi:1", "1")])
def test_a_csi_camera_goes_through_the_hardwares_converter(gst, video, monkeypatch, name, sensor):
    """The converter's stand-in takes the camera's buffers, and gives three of its own."""
    sources, gstreamer = video.sources, video.sources.gstreamer
    camera = sources.CSI_CAMERA.replace("nvarguscamerasrc sensor-id", "fakesrc num-buffers=1 name")
    monkeypatch.setattr(sources, "CSI_CAMERA", f"{camera},format=NV12 ! queue")
    converter = "fakesink async=false videotestsrc num-buffers=3 ! video/x-raw,width=64,height=720"
    monkeypatch.setattr(
        gstreamer, "FROM_NVMM", gstreamer.FROM_NVMM.replace("nvvidconv", f"{converter} ! identity")
    )
    with sources.opened(name) as source:
        assert source.stop.__self__._pipeline.get_by_name(sensor)
        layouts = [frame.layout[:3] for frame, _ in source.frames]
    assert layouts == [(720, 64, PIXEL_FORMATS.index("nv12-bt601"))] * 3


@pytest.mark.parametrize("name", ["2", "/dev/video2"])
def test_a_usb_camera_is_decoded_or_left_to_opencv(gst, video, monkeypatch, tmp_path, name):
    sources, capture = video.sources, video.cv2.VideoCapture
    (tmp_path / "dev").mkdir()
    stand_in = clip(tmp_path / "dev/video2", TEAL, TEAL, form="avi")
    monkeypatch.setattr(
        video.cv2, "VideoCapture", lambda given: str(given) == name and capture(stand_in)
    )
    for camera, format in [
        (f"filesrc location={tmp_path}{{}}", "nv12-bt601-full"),
        ("nosuchsrc", "bgr"),
    ]:
        monkeypatch.setattr(sources, "USB_CAMERA", camera)
        with sources.opened(name) as source:
            (frame, _), _ = source.frames
        assert (PIXEL_FORMATS[frame.layout.format], source.rate) == (format, 25)
        np.testing.assert_allclose(sources.bgr(frame)[0, 0, ::-1], TEAL, atol=4)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.avi", "Cannot read a frame from absent.avi. There is no such file"),
        ("nosuchsrc ! queue", 'no element "nosuchsrc"'),
        ("filesrc location=absent.avi ! queue", "not found"),
        (pattern(count=0), "Cannot read a frame"),
        (pattern(caps="colorimetry=bt2020"), "cannot read NV12 of colorimetry bt2020"),
        (__file__, "as an image or a video"),
    ],
    ids=["file", "element", "start", "empty", "colours", "text"],
)
def test_a_source_that_cannot_start_is_refused(gst, video, colour_meter, calls, source, message):
    with pytest.raises(SystemExit, match=message):
        video.main([*colour_meter, pattern(), source])
    assert not calls


def test_the_remedy_for_other_colours_works(gst, video, colour_meter, calls):
    source = f"{pattern(caps='colorimetry=bt2020')} ! videoconvert ! video/x-raw,format=BGRx"
    video.main([*colour_meter, f"{source} ! appsink drop=true"])
    assert PIXEL_FORMATS[calls[0][0][0].layout.format] == "nv12-bt601"


def test_a_file_that_gstreamer_cannot_decode_is_read_all_the_same(
    gst, video, colour_meter, calls, tmp_path
):
    video.main([*colour_meter, clip(tmp_path / "v.nut", TEAL, TEAL, codec="ffv1")])
    np.testing.assert_allclose([measured(found) for ((_, found),) in calls], [TEAL] * 2, atol=3)


def test_a_file_that_is_cut_short_is_told_of(either, video, tmp_path, capsys):
    path = clips.write(tmp_path / "v.avi", clips.moving(50), codec="mjpeg")
    path.write_bytes(path.read_bytes()[: clips.places(path)[20][0] - 8])
    with video.sources.opened(str(path)) as source:
        assert len(list(source.frames)) == 20
    assert "cut short" in capsys.readouterr().err


def test_a_phones_video_is_turned_upright(gst, video, tmp_path):
    picture = np.zeros((32, 48, 3), np.uint8)
    picture[:16, :16] = 255
    path = clips.write(tmp_path / "v.mov", [picture], codec="mjpeg")
    data = bytearray(path.read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = np.array([0, 1 << 16, 0, -1 << 16, 0], ">i4").tobytes()
    path.write_bytes(data)
    with video.sources.opened(str(path)) as source, videos.Video(path) as wanted:
        ((frame, _),) = source.frames
        assert frame.size == (48, 32) and PIXEL_FORMATS[frame.layout.format].startswith("nv12")
        assert np.array_equal(video.sources.bgr(frame) > 128, next(iter(wanted)).pixels > 128)


def test_no_source_is_written_over(video, tmp_path):
    sources = [clip(tmp_path / name, TEAL) for name in ("a.avi", "out-0.avi")]
    with pytest.raises(SystemExit, match=r"Cannot write .*out-0\.avi"):
        video.main(["m.engine", *sources, "-o", str(tmp_path / "out.avi")])


def test_five_sources_share_an_engines_batch_of_four(gst, fake_engine, video, calls):
    colours = [(40 * n, 250 - 40 * n, 128) for n in range(1, 6)]
    patterns = [pattern(colour, caps=f"width={colour[0] + 2},height=32") for colour in colours]
    video.main([str(fake_engine("packed")), *patterns, "--threshold=0"])
    (batch,) = calls
    found = [[255 * each.scores[each.labels == n].mean() for n in range(3)] for _, each in batch]
    np.testing.assert_allclose(found, colours, atol=3)


@pytest.fixture
def red_clip(tmp_path):
    """Red but for its second frame."""
    return clip(tmp_path / "v.avi", (255, 0, 0), (0, 0, 255), *[(255, 0, 0)] * 4)


@pytest.mark.parametrize("name", ["detector", "small_detector"])
def test_boxes_are_drawn_on_a_video(either, fake_engine, video, red_clip, tmp_path, capsys, name):
    output = tmp_path / "out.avi"
    video.main([str(fake_engine(name)), red_clip, "-o", str(output), "--frames", "4"])
    summary = capsys.readouterr().out.splitlines()[-1]
    assert summary.startswith("4 frames, ")
    assert all(part in summary for part in ("frames a second", "capture", "inference", "drawing"))
    drawn = [frame[50, 84, 1] > 60 for frame in clips.read(output)[0]]  # on the cat's edge
    assert drawn == [True, False, True, True]


def test_the_three_stages_overlap(either, fake_engine, video, red_clip, tmp_path, monkeypatch):
    together, met = threading.Barrier(3, timeout=10), []

    def meeting(function, at):
        calls = iter(range(99))

        def call(*arguments):
            if next(calls) == at:
                met.append(together.wait())
            return function(*arguments)

        return call

    monkeypatch.setattr(video.trt_deform, "Frame", meeting(video.trt_deform.Frame, 2))
    monkeypatch.setattr(Detector, "__call__", meeting(Detector.__call__, 1))
    monkeypatch.setattr(video, "draw", meeting(video.draw, 0))
    threads = threading.active_count()
    video.main([str(fake_engine("detector")), red_clip, "-o", str(tmp_path / "out.avi")])
    assert len(met) == 3 and threading.active_count() == threads


def test_each_frame_of_a_video_is_classified(either, fake_engine, video, tmp_path, capsys):
    source = clip(tmp_path / "v.avi", (0, 255, 255), (255, 0, 255), (255, 255, 0))
    engine = str(fake_engine("image"))
    capsys.readouterr()
    with pytest.raises(SystemExit, match="does not say how its images are normalised"):
        video.main([engine, source])
    video.main([engine, source, "--imagenet"])
    # The engine negates its input, so the "class" lies in the darkest of the 4x6 RGB planes.
    lines = capsys.readouterr().out.splitlines()
    assert [int(line.split()[3].rstrip(",")) // 24 for line in lines] == [0, 1, 2]
    side = tmp_path / "image.engine.json"
    recorded = {"version": 1, "mean": [0], "std": [1], "bgr": True}
    side.write_text(json.dumps({**json.loads(side.read_text()), "preprocessing": recorded}))
    video.main([engine, source])
    lines = capsys.readouterr().out.splitlines()
    assert [int(line.split()[3].rstrip(",")) // 24 for line in lines] == [2, 1, 0]
    with pytest.raises(SystemExit, match="several sources need a whole detector"):
        video.main([engine, source, source])


def test_masks_and_keypoints_are_drawn(video, tmp_path):
    pytest.importorskip("onnxruntime")
    frame = np.full((64, 96, 3), (200, 20, 20), np.uint8)
    with Detector(MODELS["with_masks"].write(tmp_path / "m.onnx"), threshold=0.6) as detector:
        found = detector(frame)
    drawn, boxes = np.zeros_like(frame), np.zeros_like(frame)
    video.draw(drawn, found)
    video.draw(boxes, type(found)(found.boxes, found.scores, found.labels, found.classes))
    added, masks = (drawn != boxes).any(2), found.masks.any(0)
    assert masks.any() and added[masks & ~boxes.any(2)].mean() > 0.9
    assert 0 < added[~masks].sum() < 0.05 * added.size
