"""Files that are written whole or not at all."""

from __future__ import annotations

import os
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator, Union

from .errors import InputError

PathLike = Union[str, "os.PathLike[str]"]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which takes its place only if the block succeeds."""
    target = Path(path)
    scratch = target.parent / f".{uuid.uuid4().hex[:12]}.part{target.suffix}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with open(scratch, "rb") as written:
            os.fsync(written.fileno())
        os.replace(scratch, target)
    except OSError as error:
        raise InputError(
            f"Cannot write {target}: {error.strerror or error}.",
            "Name a file in a writable folder that has free space.",
        ) from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_bytes(path: PathLike, data: bytes | memoryview) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)
