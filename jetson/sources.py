"""video.py's sources: cameras, files, addresses and pipelines, and batches of their frames."""

from __future__ import annotations

import itertools
import re
import sys
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Generator, Iterator, Optional, Sequence, Tuple
from urllib.parse import quote

import cv2
import gstreamer
import numpy as np

from trt_deform import Error, Frame
from trt_deform.formats import videos
from trt_deform.operators.frame import FIRST_NV12, colour_matrix

#: A frame, and its time in seconds if it is from a file.
Timed = Tuple[Frame, Optional[float]]

CSI_CAMERA = "nvarguscamerasrc sensor-id={} ! video/x-raw(memory:NVMM),width=1280,height=720"
USB_CAMERA = "v4l2src device={}"
#: How long a batch waits for more cameras, once it has a frame.
PATIENCE_SECONDS = 0.01


@dataclass
class Source:
    """An open source. `stop` ends a wait for its next frame, from any thread."""

    name: str
    frames: Iterator[Timed]
    rate: float
    is_live: bool
    stop: Callable[[], None] = lambda: None
    #: Why it ended before its time, if it did.
    failure: Error | None = None


def bgr(frame: Frame) -> np.ndarray:
    """A copy to draw on. OpenCV's own NV12 has only BT.601's limited range, and even sizes."""
    height, width, format, *_ = frame.layout
    if format < FIRST_NV12:
        return np.array(frame.colours("bgr"), order="C")
    luma, chroma = frame.planes
    pairs = chroma.reshape(len(chroma), -1, 2)
    pairs = cv2.resize(pairs, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)[:height, :width]
    return cv2.transform(cv2.merge([luma, *cv2.split(pairs)]), colour_matrix(format)[::-1])


@contextmanager
def opened(name: str) -> Iterator[Source]:
    """GStreamer reads it if it can. Otherwise PyAV reads a file, and OpenCV a camera."""
    with ExitStack() as stack:
        is_file = not name.isdecimal() and Path(name).is_file()
        yield _file(name, stack) if is_file else _camera(name, stack)


def _address(uri: str) -> str:
    return f'uridecodebin uri="{quote(uri, safe="%/:?#[]@!$&()*+,;=")}" ! video/x-raw(ANY)'


def _falling_back(name: str, error: Error) -> None:
    print(f"{name} is read without GStreamer, on the CPU. {error.cause}", file=sys.stderr)


def _file(name: str, stack: ExitStack) -> Source:
    video = stack.enter_context(videos.Video(Path(name)))  # it refuses what is no video
    rate = float(video.rate)
    if video.streams == 1:  # of several, GStreamer would take the first, which may be a thumbnail
        try:
            stream = gstreamer.Stream(_address(Path(name).resolve().as_uri()))
            stack.enter_context(closing(stream))
            return Source(name, _played(video, stream), rate, False, stream.stop)
        except Error as error:
            _falling_back(name, error)
    return Source(name, _decoded(video), rate, False)


def _played(video: videos.Video, stream: gstreamer.Stream) -> Iterator[Timed]:
    rate = float(video.rate)
    time, shift = -1 / rate, None
    for frame, stamp in iter(stream.read, None):
        if stamp is None:
            time += 1 / rate
        else:
            # Recordings that were joined each have their own clock.
            shift = time + 1 / rate - stamp if shift is None or stamp + shift < time else shift
            time = stamp + shift
        yield frame, time
    if not stream.is_stopped:
        video.skim()  # GStreamer takes a file that is cut short for a shorter one
        _report_damage(video, stream.is_damaged)


def _decoded(video: videos.Video) -> Iterator[Timed]:
    for frame in video:
        yield Frame(frame.pixels, "rgb"), frame.time
    _report_damage(video)


def _report_damage(video: videos.Video, is_known: bool = False) -> None:
    if is_known or video.faults or video.cut_short:
        print(f"{video.path} is damaged or cut short: frames are missing.", file=sys.stderr)


def _camera(name: str, stack: ExitStack) -> Source:
    opencv_may = True
    if csi := re.fullmatch(r"csi(?::(\d+))?", name):
        pipeline, opencv_may = CSI_CAMERA.format(csi[1] or 0), False
    elif usb := re.fullmatch(r"(?:/dev/video)?(\d+)", name):
        pipeline = USB_CAMERA.format(f"/dev/video{usb[1]}")
    elif re.match(r"\w+://", name):
        pipeline = _address(name)
    elif "!" in name:
        pipeline, opencv_may = re.sub(r"!\s*appsink[^!]*$", "", name), False
    else:
        return _captured(name, stack, "There is no such file.")
    try:
        stream = stack.enter_context(closing(gstreamer.Stream(pipeline)))
    except Error as error:
        if not opencv_may:
            raise Error(f"Cannot read a frame from {name}. {error.cause}", error.remedy) from error
        source = _captured(name, stack, error.cause)
        _falling_back(name, error)
        return source
    frames = ((frame, None) for frame, _ in iter(stream.read, None))
    return Source(name, frames, stream.rate, stream.is_live, stream.stop)


def _captured(name: str, stack: ExitStack, otherwise: str) -> Source:
    capture = cv2.VideoCapture(int(name) if name.isdecimal() else name)
    stack.callback(capture.release)
    ok, first = capture.read()
    if not ok:
        raise Error(
            f"Cannot read a frame from {name}. {otherwise}", "Check the file or the camera."
        )
    later = itertools.takewhile(lambda read: read[0], (capture.read() for _ in itertools.count()))
    pictures = itertools.chain([first], (pixels for _, pixels in later))
    frames = ((Frame(pixels, "bgr"), None) for pixels in pictures)
    return Source(name, frames, capture.get(cv2.CAP_PROP_FPS), True)


def batches(
    sources: Sequence[Source], limit: int | None
) -> Generator[dict[int, Timed], None, None]:
    """The next frame of each source that has one, by the source's number; up to `limit` of each.

    Files keep in step. A camera that is slow, has stalled or has failed holds up no other.
    """
    streams = [itertools.islice(source.frames, limit) for source in sources]
    with ThreadPoolExecutor(len(sources)) as pool, ExitStack() as stack:
        for source in sources:
            stack.callback(source.stop)
        coming = {n: pool.submit(next, stream, None) for n, stream in enumerate(streams)}
        while coming:
            wait(coming.values(), return_when=FIRST_COMPLETED)
            wait(
                coming.values(),
                PATIENCE_SECONDS if any(sources[n].is_live for n in coming) else None,
            )
            batch = {}
            for number in sorted(n for n, future in coming.items() if future.done()):
                try:
                    timed = coming.pop(number).result()
                except Error as error:
                    timed, sources[number].failure = None, error
                    print(f"{sources[number].name} has failed. {error.cause}", file=sys.stderr)
                if timed is not None:
                    batch[number], coming[number] = timed, pool.submit(next, streams[number], None)
            if batch:
                yield batch
