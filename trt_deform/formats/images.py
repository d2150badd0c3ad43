"""An image file as an engine's input."""

from __future__ import annotations

import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, Sequence

import numpy as np

from trt_deform.errors import InputError, SetupError, raise_if_exhausted

from .shapes import Shape, spell

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
MAX_PIXELS = 1 << 26
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """A float input gets (pixel in [0, 1] − mean) / std, and an integer one gets 0 to 255."""

    mean: Sequence[float] = (0,)
    std: Sequence[float] = (1,)
    bgr: bool = False

    def describe(self, shape: Shape, dtype: np.dtype) -> str:
        height, width, channels = _layout(shape)[0]
        colours = "grey" if channels == 1 else "BGR" if self.bgr else "RGB"
        values = "0 to 255"
        if dtype.kind == "f":
            values = f"scaled to [0, 1], mean {list(self.mean)}, std {list(self.std)}"
        return (
            f"turned upright, {colours} without alpha, stretched bilinearly to {height}x{width}, "
            f"{values}, as {spell(shape)}"
        )

    def load(self, path: Path, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """The image in `shape`, repeated along the batch axis if that is longer than 1."""
        (height, width, channels), channels_first = _layout(shape)
        if not {len(self.mean), len(self.std)} <= {1, channels} or 0 in self.std:
            raise InputError(
                f"Cannot use the mean {list(self.mean)} and std {list(self.std)}.",
                f"Give 1 or {channels} numbers for each, and no std of 0.",
            )
        pixels = _read(path, height, width, channels)
        if self.bgr:
            pixels = pixels[..., ::-1]
        pixels = (pixels - self.mean) / self.std if dtype.kind == "f" else np.rint(255 * pixels)
        pixels = pixels.transpose(2, 0, 1) if channels_first else pixels
        return np.broadcast_to(pixels.astype(dtype), shape)


def fits(shape: Shape) -> bool:
    return len(shape) >= 3 and (shape[-3] in (1, 3) or shape[-1] in (1, 3))


def completed(shape: Shape, path: Path) -> Shape:
    """`shape` with its open sizes, which are -1, as one colour image of that file has them."""
    if -1 not in shape or len(shape) < 3:
        return shape
    with _opened(path) as image:
        own = image.height, image.width
    last = shape[-3] not in (1, 3) and shape[-1] in (1, 3)
    sizes = (1,) * (len(shape) - 3) + ((*own, 3) if last else (3, *own))
    return tuple(size if size >= 0 else other for size, other in zip(shape, sizes))


def _layout(shape: Shape) -> tuple[Shape, bool]:
    """(height, width, channels), and whether the channels come first."""
    if len(shape) >= 3 and shape[-3] in (1, 3):
        return (*shape[-2:], shape[-3]), True
    if len(shape) >= 3 and shape[-1] in (1, 3):
        return shape[-3:], False
    raise InputError(
        f"An image cannot fill an input of shape {spell(shape)}: it needs 1 or 3 channels.",
        "Give a .npy file instead.",
    )


@contextmanager
def _opened(path: Path) -> Iterator[Picture]:
    """The image, upright."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise SetupError("Reading images needs Pillow.", "Run `pip install pillow`.") from error
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's own, looser, size warning among them
            with Image.open(path) as stored:
                if stored.width * stored.height > MAX_PIXELS:
                    raise ValueError(
                        f"it has {stored.height}x{stored.width} pixels; the limit is {MAX_PIXELS:,}"
                    )
                yield ImageOps.exif_transpose(stored)
    except Exception as error:  # each of Pillow's decoders has its own
        raise_if_exhausted(error, f"Cannot read {path}")
        raise InputError(
            f"Cannot read the image {path}: {error}.", "Give a whole PNG, JPEG, TIFF or BMP file."
        ) from error


def _read(path: Path, height: int, width: int, channels: int) -> np.ndarray:
    """[height, width, channels], from 0 to 1."""
    with _opened(path) as image:
        from PIL import Image

        # Pillow would clip deep grey images to 255 on the way to RGB.
        white = 65535 if image.mode.startswith("I") else 1 if image.mode == "F" else 255
        if white == 255:
            image = image.convert("RGB").convert("RGB" if channels == 3 else "L")
        else:
            image = Image.fromarray(np.asarray(image, np.float32))
        image = image.resize((width, height), getattr(Image, "Resampling", Image).BILINEAR)
    pixels = np.asarray(image, np.float32).reshape(height, width, -1) / white
    return np.broadcast_to(pixels, (height, width, channels))
