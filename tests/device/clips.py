"""Small videos, written and read with PyAV alone."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

_MILLISECOND = Fraction(1, 1000)


def moving(count, height=64, width=96):
    noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    return [np.roll(noise, number, 1) for number in range(count)]


def write(path, frames, times=None, form=None, codec="libx264", options=None, **coding):
    """At 25 frames a second unless `times` are given, with a key frame in every ten."""
    av = pytest.importorskip("av")
    with av.open(f"file:{path}", "w", form, container_options=options or {}) as file:
        coding = {"g": "10", "bf": "0", "sc_threshold": "0" if "264" in codec else "1e9", **coding}
        stream = file.add_stream(codec, rate=25, options=coding)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if times:
            stream.codec_context.time_base = _MILLISECOND
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            if times:
                frame.pts, frame.time_base = round(1000 * times[number]), _MILLISECOND
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return Path(path)


def read(path):
    """The frames, and their times."""
    with pytest.importorskip("av").open(str(path)) as file:
        frames = list(file.decode(video=0))
    return [frame.to_ndarray(format="rgb24") for frame in frames], [frame.time for frame in frames]


def places(path):
    """Where each packet starts, and its size."""
    with pytest.importorskip("av").open(str(path)) as file:
        return [(packet.pos, packet.size) for packet in file.demux(video=0) if packet.size]


def spoil(path, packet):
    start, size = places(path)[packet]
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(size))
