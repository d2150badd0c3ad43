"""Reading and writing videos. It also runs with PyAV 12.3, the last for Python 3.8."""

import struct
from fractions import Fraction

import numpy as np
import pytest

from tests.device import clips
from trt_deform import InputError
from trt_deform.formats import drawn, videos

av = pytest.importorskip("av")

FORMS = [
    ("mp4", "libx264"),
    ("matroska", "libx264"),
    ("mpegts", "libx264"),
    ("avi", "mjpeg"),
    ("flv", "libx264"),
]


def read(path):
    with videos.Video(path) as video:
        return list(video), video


@pytest.mark.parametrize(
    ("form", "codec"),
    [
        *FORMS,
        ("avi", "libx264"),
        ("h264", "libx264"),
        ("mpeg", "mpeg2video"),
        ("webm", "libvpx"),
        ("asf", "wmv2"),
    ],
)
def test_any_container_under_any_name(tmp_path, form, codec):
    coding = {"bf": "2"} if codec == "libx264" else {}
    path = clips.write(tmp_path / "a:b %d.dat", clips.moving(12), None, form, codec, **coding)
    frames, video = read(path)
    assert [frame.number for frame in frames] == list(range(12))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(12) / 25)
    assert not (video.faults or video.cut_short or any(frame.damaged for frame in frames))


@pytest.mark.parametrize("text", ["A note.\n" * 300, "ffconcat version 1.0\nfile v.mp4\n", ""])
def test_text_is_no_video(tmp_path, text):
    clips.write(tmp_path / "v.mp4", clips.moving(2))
    (tmp_path / "notes.txt").write_text(text)
    with pytest.raises(InputError, match="as an image or a video"):
        videos.Video(tmp_path / "notes.txt")


@pytest.mark.parametrize(
    ("matrix", "turn"),
    [
        ((0, 1, -1, 0), lambda x: np.rot90(x, -1)),  # a telephone held upright
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda x: np.rot90(x, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_frames_are_turned_as_a_player_turns_them(tmp_path, matrix, turn):
    path = clips.write(tmp_path / "v.mp4", clips.moving(2))
    stored, data = read(path)[0], bytearray(path.read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">9i", data, data.index(b"tkhd") + 44, a, b, 0, c, d, 0, 0, 0, 1 << 30)
    path.write_bytes(data)
    assert np.array_equal(read(path)[0][1].pixels, turn(stored[1].pixels))


def test_colours_follow_the_videos_matrix(tmp_path):
    with av.open(str(tmp_path / "v.mp4"), "w") as file:
        stream = file.add_stream("libx264", rate=25, options={"colorspace": "bt709"})
        stream.width = stream.height = 64
        red = np.repeat(np.uint8([63, 102, 240]), [4096, 1024, 1024]).reshape(96, 64)
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(red, "yuv420p")), *stream.encode()])
    assert read(tmp_path / "v.mp4")[0][0].pixels[9, 9].tolist() == pytest.approx([255, 0, 0], abs=3)


@pytest.mark.parametrize("count", [30, 300])
@pytest.mark.parametrize(("form", "codec"), FORMS[:3])
def test_damage_is_counted_and_passed(tmp_path, form, codec, count):
    options = {"cluster_time_limit": "300"} if form == "matroska" else {}
    path = clips.write(tmp_path / "v", clips.moving(count), None, form, codec, options)
    clips.spoil(path, count - 24)
    frames, video = read(path)
    assert (bool(video.faults), video.cut_short) == (True, False)
    assert count - 12 <= len(frames) <= count
    assert (frames[-1].time, frames[-1].damaged) == (pytest.approx((count - 1) / 25), False)


@pytest.mark.parametrize("count", [30, 300])
@pytest.mark.parametrize(("form", "codec"), [FORMS[0], FORMS[1], FORMS[3]])
def test_a_cut_is_noticed(tmp_path, form, codec, count):
    options = {"movflags": "faststart"} if form == "mp4" else {}
    path = clips.write(tmp_path / "v", clips.moving(count), None, form, codec, options)
    whole, (start, size) = path.read_bytes(), clips.places(path)[count - 10]
    for end in (start, start + size // 2):
        path.write_bytes(whole[:end])
        frames, video = read(path)
        assert video.cut_short
        assert count - 10 <= len(frames) <= count - 9


def test_joined_recordings_go_on_in_time(tmp_path):
    path = clips.write(tmp_path / "v.ts", clips.moving(5))
    path.write_bytes(2 * path.read_bytes())
    assert [frame.time for frame in read(path)[0]] == pytest.approx(np.arange(10) / 25)


@pytest.mark.parametrize("size", [(64, 96), (33, 47)])
@pytest.mark.parametrize("suffix", videos.CODECS)
def test_what_is_written_has_its_size_times_and_colours(tmp_path, suffix, size):
    path, times = tmp_path / f"v{suffix}", [0, 0.04, 0.08, 2, 2.04]
    with videos.writing(path, 25) as add:
        for time in times:
            add(np.full((*size, 3), (200, 30, 90), np.uint8), time)
    frames, shown = clips.read(path)
    assert np.subtract(shown, shown[0]).tolist() == pytest.approx(times)
    assert np.abs(np.int32(frames) - np.full((*size, 3), (200, 30, 90))).max() <= 4
    _, video = read(path)
    assert (video.faults, video.cut_short, drawn.is_marked(path)) == (0, False, True)


def test_wide_pixels_stay_wide(tmp_path):
    with videos.writing(tmp_path / "v.mp4", 25, aspect=Fraction(4, 3)) as add:
        add(clips.moving(1)[0])
    assert read(tmp_path / "v.mp4")[1].aspect == Fraction(4, 3)


def test_avi_refuses_times_that_it_cannot_hold(tmp_path):
    with pytest.raises(InputError, match="faster"), videos.writing(tmp_path / "v.avi", 5) as add:
        for number, frame in enumerate(clips.moving(9)):
            add(frame, number / 100)
    assert not list(tmp_path.iterdir())
