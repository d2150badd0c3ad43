"""`accept`: the lines whose baked-in values the user vouches for."""

from __future__ import annotations

import os
from pathlib import PurePath
from typing import Collection, Sequence, Union

from trt_deform.errors import InputError

from .traced_numbers import Line

#: Lines, each as "net.py:12".
Accept = Union[str, Sequence[str], None]


def listed(accept: Accept) -> list[str]:
    entries = [accept] if isinstance(accept, str) else accept or []
    if not isinstance(entries, (list, tuple, set)) or not all(isinstance(e, str) for e in entries):
        raise InputError(
            f"accept must be a list of lines, got {accept!r}.",
            'Name each as the error for a baked-in value does: accept=["net.py:12"].',
        )
    return [entry.strip().rstrip(":") for entry in entries]


def named_by(entry: str, lines: Collection[Line]) -> list[Line]:
    """The lines with that number, in a file that has that path or whose path ends so."""
    file, _, number = entry.rpartition(":")
    numbered = [line for line in lines if file and str(line.number) == number.strip()]
    same = [line for line in numbered if os.path.realpath(line.file) == os.path.realpath(file)]
    end = PurePath(file).parts
    return same or [line for line in numbered if PurePath(line.file).parts[-len(end) :] == end]


def name_of(line: Line, lines: Collection[Line]) -> str:
    """The shortest entry that names `line` alone among `lines`."""
    parts = PurePath(line.file).parts
    names = (f"{PurePath(*parts[-n:])}:{line.number}" for n in range(1, len(parts) + 1))
    return next((n for n in names if named_by(n, lines) == [line]), f"{line.file}:{line.number}")
