"""The mark at the end of an image or a video that trt-deform drew, and so may replace.

Editors and converters keep a comment in a file's metadata. They drop what follows its last frame.
"""

from __future__ import annotations

import os
import struct
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from trt_deform.files import replacing

_MARK = b"\ndrawn by trt-deform, %020d\n"
_LENGTH = len(_MARK % 0)
#: What makes the mark padding in each container. Readers of images stop before it.
_HEADERS = {
    "mp4": struct.pack(">I4s", 8 + _LENGTH, b"free"),
    "mov": struct.pack(">I4s", 8 + _LENGTH, b"free"),
    "avi": struct.pack("<4sI", b"JUNK", _LENGTH + _LENGTH % 2) + bytes(_LENGTH % 2),
    "matroska": bytes([0xEC, 0x80 + _LENGTH]),
    "webm": bytes([0xEC, 0x80 + _LENGTH]),
    "mpegts": b"\x47\x1f\xff\x10".ljust(188 - _LENGTH, b"\xff"),
}


@contextmanager
def writing(path: Path, container: str = "", tidy: bool = True) -> Iterator[Path]:
    """As `replacing`, and the file is marked. `container` is FFmpeg's name for a video's."""
    with replacing(path, tidy) as scratch:
        yield scratch
        with open(scratch, "ab") as file:
            file.write(_HEADERS[container] if container else b"")
            file.write(_MARK % file.tell())


def is_marked(path: Path) -> bool:
    """The mark has its own place in the file, so one that was added to a user's does not count."""
    with open(path, "rb") as file:
        place = file.seek(max(os.fstat(file.fileno()).st_size - _LENGTH, 0))
        return file.read() == _MARK % place
