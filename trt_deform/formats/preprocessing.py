"""How images become a network's inputs, as its ONNX file and its engine's side file record it.

A whole detector needs no such record: its graph preprocesses, as `detector` describes.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

import numpy as np

from trt_deform.errors import InputError

from . import detector, engine_file, images, onnx_file
from .images import Preprocessing
from .shapes import Shape

#: Where an ONNX file's metadata has the record, as JSON.
KEY = "trt_deform.preprocessing"
VERSION = 1
_CHOICES = """State what the network was trained on, with one of these:
  --imagenet                   ImageNet's mean and std
  --mean 0 --std 1             values from 0 to 1
  --mean 0.5 --std 0.5         values from -1 to 1
  --mean 0 --std 0.00392157    values from 0 to 255
Add --bgr if it takes BGR. In Python they are mean=, std= and bgr=. Given to export or rewrite, \
they are recorded in the file."""


def read(path: Path) -> Preprocessing | None:
    """That of an ONNX file, or None if it records none."""
    return parse(onnx_file.metadata(path).get(KEY), path)


def of_engine(path: Path) -> Preprocessing | None:
    """That in an engine's side file, or None. A whole detector takes its frames as they are."""
    record, side = engine_file.read_record(path), engine_file.record_path(path)
    if record and record.detector:
        order = detector.parse(record.detector, side).frame_order
        return Preprocessing(std=(1 / 255,), bgr=order == "bgr")
    return parse(record.preprocessing, side) if record else None


def to_dict(preprocessing: Preprocessing | None) -> dict[str, object]:
    if preprocessing is None:
        return {}
    mean, std = (list(map(float, part)) for part in (preprocessing.mean, preprocessing.std))
    return {"version": VERSION, "mean": mean, "std": std, "bgr": bool(preprocessing.bgr)}


def parse(stored: str | Mapping[str, object] | None, source: object) -> Preprocessing | None:
    """From `to_dict`'s result, or its JSON. Errors name `source`."""
    if not stored:
        return None
    try:
        found: dict[str, Any] = json.loads(stored) if isinstance(stored, str) else dict(stored)
        if found["version"] != VERSION:
            raise InputError(
                f"{source} records its image settings in version {found['version']!r}; "
                f"this release reads {VERSION}.",
                "Upgrade trt-deform, or make the file again with this release.",
            )
        mean, std = (tuple(map(float, found[part])) for part in ("mean", "std"))
        if not (all(map(math.isfinite, mean + std)) and isinstance(found["bgr"], bool)):
            raise ValueError("a value is out of range")
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise InputError(
            f"The record of image settings in {source} is damaged.",
            "Copy the file again, or make it again.",
        ) from error
    return Preprocessing(mean, std, found["bgr"])


@dataclass(frozen=True)
class _Unstated(Preprocessing):
    """Fills integer inputs, which take pixels as they are, and refuses to fill float ones."""

    source: str = ""

    def describe(self, shape: Shape, dtype: np.dtype) -> str:
        if dtype.kind == "f" and images.fits(shape):
            raise InputError(f"{self.source} does not say how its images are normalised.", _CHOICES)
        return super().describe(shape, dtype)


def settle(
    source: object,
    recorded: Preprocessing | None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    bgr: bool | None = None,
) -> Preprocessing:
    """Each setting as the user gave it, or else as `source` records it.

    If neither gives a mean or a std, the result raises InputError once an image needs them.
    """
    given: dict[str, Any] = {} if bgr is None else {"bgr": bgr}
    for name, numbers in (("mean", mean), ("std", std)):
        given.update({} if numbers is None else {name: tuple(np.ravel(numbers).tolist())})
    if recorded is None and mean is None and std is None:
        return _Unstated(**given, source=str(source))
    return replace(recorded or Preprocessing(), **given)


def shown_by(examples: Iterable[np.ndarray]) -> Preprocessing | None:
    """The plain reading, from 0 to 1, if a model's example inputs are pictures in that range.

    Noise shows nothing: people trace with torch.rand whatever their network was trained on.
    """
    pictures = list(filter(is_picture, examples))
    # Bicubic resizing overshoots a little. Other normalisations leave the range by far more.
    plain = all(x.min() > -0.1 and 0.25 < x.max() < 1.1 for x in pictures)
    return Preprocessing() if pictures and plain else None


def is_picture(array: np.ndarray) -> bool:
    """Whether floats vary, and have the steps of 8-bit pixels or are smooth from row to row."""
    if array.dtype.kind != "f" or not array.size or not images.fits(array.shape):
        return False
    values = array.astype(np.float32)
    values = values if values.shape[-3] in (1, 3) else np.moveaxis(values, -1, -3)
    spread = values.var((-2, -1)).mean()
    if values.shape[-2] < 2 or not spread > 0 or len(np.unique(values.flat[:65536])) < 16:
        return False
    stepped = abs(255 * values - np.rint(255 * values)).max() < 0.1
    return bool(stepped or np.square(np.diff(values, axis=-2)).mean() < spread / 2)
