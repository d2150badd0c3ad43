"""Video files, through OpenCV. Frames are uint8 [height, width, 3] in RGB."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Callable, Iterator

import numpy as np

from trt_deform.errors import InputError, SetupError
from trt_deform.files import replacing

from .images import MAX_PIXELS

#: The codecs that every build of OpenCV can write.
CODECS = {".mp4": "mp4v", ".m4v": "mp4v", ".mov": "mp4v", ".mkv": "mp4v", ".avi": "MJPG"}
_USUAL_RATE = 30.0


def _opencv() -> ModuleType:
    try:
        import cv2
    except ImportError as error:
        raise SetupError(
            f"Videos need OpenCV, which cannot be imported: {error}.",
            "Run `pip install opencv-python-headless`; on a Jetson, "
            "`sudo apt install nvidia-opencv`.",
        ) from error
    return cv2


class Video:
    """Iterate over it once. `length` is the number of frames that the file claims, or 0."""

    def __init__(self, path: Path) -> None:
        self._cv2 = cv2 = _opencv()
        # An absolute path is never taken for an address or a GStreamer pipeline.
        self._capture = cv2.VideoCapture(str(path.absolute()))
        found, self._first = self._capture.read()
        if not found:
            raise InputError(f"Cannot read the video {path}.", "Give a whole MP4 or AVI file.")
        if self._first[..., 0].size > MAX_PIXELS:
            raise InputError(f"The frames of {path} exceed the limit of {MAX_PIXELS:,} pixels.")
        self.rate: float = self._capture.get(cv2.CAP_PROP_FPS)
        self.length = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)

    def __iter__(self) -> Iterator[np.ndarray]:
        found, frame = True, self._first
        while found:
            yield self._cv2.cvtColor(frame, self._cv2.COLOR_BGR2RGB)
            found, frame = self._capture.read()
        self._capture.release()


@contextmanager
def writing(path: Path, rate: float, bgr: bool = False) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that adds a frame. The file appears if the block succeeds."""
    cv2 = _opencv()
    rate = rate if 0 < rate < 1000 else _USUAL_RATE  # a camera may not tell
    writer, count = cv2.VideoWriter(), 0
    failure = InputError(
        f"OpenCV cannot write the video {path}.", "Check the free space, or name an .avi file."
    )
    with replacing(path) as scratch:
        name = str(scratch.absolute())

        def add(frame: np.ndarray) -> None:
            nonlocal count
            codec = cv2.VideoWriter_fourcc(*CODECS[path.suffix.lower()])
            if not count and not writer.open(name, codec, rate, frame.shape[1::-1]):
                raise failure
            writer.write(frame if bgr else cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
            count += 1

        try:
            yield add
        finally:
            writer.release()
        # OpenCV does not report a failed write, and the index at the file's end is then missing.
        if cv2.VideoCapture(name).get(cv2.CAP_PROP_FRAME_COUNT) < 1:
            raise failure
