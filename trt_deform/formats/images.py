"""An image file as an engine's input."""

from __future__ import annotations

import warnings
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator, Mapping, Sequence

import numpy as np

from trt_deform.errors import InputError, SetupError, raise_if_exhausted

from .destinations import IMAGE, VIDEO
from .shapes import Shape, spell

if TYPE_CHECKING:
    from types import ModuleType

    from PIL.Image import Image as Picture

MAX_PIXELS = 1 << 26
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SUBFILE, _BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 254, 258, 262, 339  # TIFF's tags
_PREVIEW_OR_MASK = 0b101
_ORIENTATION, _TURNED = 274, (5, 6, 7, 8)  # EXIF's tag, and its quarter turns
#: Pillow knows these by their first bytes, and cannot read them by itself.
_NOT_READ = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
#: Their other pictures are previews, depth maps or layers of the first.
_ONE_PAGE = ("MPO", "PSD")
_ROUNDING = 1e-3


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

    def load(self, path: Path, shape: Shape, dtype: np.dtype, page: int = 0) -> np.ndarray:
        """The image in `shape`, repeated along the batch axis if that is longer than 1."""
        (height, width, channels), channels_first = _layout(shape)
        if not {len(self.mean), len(self.std)} <= {1, channels} or 0 in self.std:
            raise InputError(
                f"Cannot use the mean {list(self.mean)} and std {list(self.std)}.",
                f"Give 1 or {channels} numbers for each, and no std of 0.",
            )
        pixels = _read(path, page, height, width, channels)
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


def pillow() -> ModuleType:
    try:
        from PIL import Image
    except ImportError as error:
        raise SetupError("Images need Pillow.", "Run `pip install pillow`.") from error
    return Image


def format_of(path: Path) -> str | None:
    """Pillow's name for the format that a file's name stands for, if it reads that."""
    name = pillow().registered_extensions().get(path.suffix.lower())
    return name if name in pillow().OPEN and name not in _NOT_READ else None


def is_image(path: Path) -> bool:
    """Whether Pillow knows the file's contents. A damaged image is known by its name."""
    try:
        named = format_of(path) is not None and not VIDEO.is_named(path)
    except SetupError:
        return IMAGE.is_named(path)
    return named or is_readable(path)


def is_readable(path: Path) -> bool:
    """Whether the file begins as an image does, whatever its name."""
    if path.suffix.lower() in (".mjpg", ".mjpeg"):  # a video of one JPEG after another
        return False
    with suppress(InputError), _stored(path):
        return True
    return False


@contextmanager
def _stored(path: Path) -> Iterator[Picture]:
    opener = pillow()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's own, looser, size warning among them
            with opener.open(path) as stored:
                if stored.format in _NOT_READ:
                    raise ValueError(f"Pillow does not decode {stored.format}")
                yield stored
    except InputError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own
        raise_if_exhausted(error, f"Cannot read {path}")
        raise InputError(
            f"Cannot read the image {path}: {error}.", "Give a whole PNG, JPEG, TIFF or BMP file."
        ) from error


@contextmanager
def _opened(path: Path, upright: bool = True, page: int = 0) -> Iterator[Picture]:
    with _stored(path) as stored:
        if page:
            stored.seek(_pages(stored)[page])
        yield _current(stored, upright, path)


def _current(stored: Picture, upright: bool, path: Path) -> Picture:
    """The page that `stored` is at. A deep grey one comes as floats from 0 to 1."""
    from PIL import ImageOps

    if stored.width * stored.height > MAX_PIXELS:
        raise ValueError(
            f"it has {stored.height}x{stored.width} pixels; the limit is {MAX_PIXELS:,}"
        )
    tags = dict(getattr(stored, "tag_v2", {}))
    if stored.format == "TIFF":
        # Pillow turns it as it loads, but wrongly if it has the file's name and maps the file.
        stored.filename, upright = "", False  # type: ignore[attr-defined]
        stored.load()
    return _scaled(ImageOps.exif_transpose(stored) if upright else stored, tags, path)


def _pages(stored: Picture) -> Sequence[int]:
    """The places in the file of its pages, or of an animation's frames."""
    count = 1 if stored.format in _ONE_PAGE else getattr(stored, "n_frames", 1)
    if stored.format != "TIFF":
        return range(count)
    places = [0]
    for place in range(1, count):
        stored.seek(place)
        if not getattr(stored, "tag_v2", {}).get(_SUBFILE, 0) & _PREVIEW_OR_MASK:
            places.append(place)
    return places


def upright_size(path: Path) -> tuple[int, int]:
    """The (height, width) that `frame` gives, from the header where that tells it."""
    with _stored(path) as stored:
        if stored.format == "TIFF":  # whose size some Pillows turn only as they load it
            return _current(stored, True, path).size[::-1]
        return stored.size if stored.getexif().get(_ORIENTATION) in _TURNED else stored.size[::-1]


def page_count(path: Path) -> int:
    with _stored(path) as stored:
        return len(_pages(stored))


def pages(path: Path) -> Iterator[tuple[np.ndarray, float]]:
    """Each page as `frame` gives it, and for how many milliseconds an animation shows it."""
    with _stored(path) as stored:
        places = _pages(stored)
        for place in places:
            if getattr(stored, "is_animated", False) and stored.format not in _ONE_PAGE:
                stored.seek(place)
            yield pixels_of(_current(stored, True, path)), stored.info.get("duration", 0)


def _scaled(image: Picture, tags: Mapping[int, Any], name: object) -> Picture:
    """Pillow would clip deep grey images to 255 on the way to RGB. `tags` are a TIFF file's."""
    bits, signed = tags.get(_BITS, (16,))[0], tags.get(_SAMPLE_FORMAT, (1,))[0] == 2
    remedy = "Save it with 8 or 16 unsigned bits, or as floats from 0 to 1."
    if signed or (bits > 16 and image.mode != "F"):
        raise InputError(
            f"The image {name} holds {'signed ' * signed}{bits}-bit integers, "
            "which do not say what is black and white.",
            remedy,
        )
    if not image.mode.startswith(("I", "F")):
        return image
    white = 1 if image.mode == "F" else 2**bits - 1
    values = np.asarray(image, np.float32)
    if not -_ROUNDING <= values.min() / white <= values.max() / white <= 1 + _ROUNDING:
        raise InputError(
            f"The image {name} has values from {values.min():g} to {values.max():g}; "
            f"expected 0 to {white}.",
            remedy,
        )
    values = np.clip(values / np.float32(white), 0, 1)
    return pillow().fromarray(1 - values if tags.get(_PHOTOMETRIC) == 0 else values)


def _bilinear(image: Picture, height: int, width: int) -> Picture:
    return image.resize((width, height), getattr(pillow(), "Resampling", pillow()).BILINEAR)


def _read(path: Path, page: int, height: int, width: int, channels: int) -> np.ndarray:
    """[height, width, channels], from 0 to 1."""
    with _opened(path, page=page) as image:
        white = 1 if image.mode == "F" else 255
        if white == 255:
            image = image.convert("RGB").convert("RGB" if channels == 3 else "L")
        image = _bilinear(image, height, width)
    pixels = np.asarray(image, np.float32).reshape(height, width, -1) / white
    return np.broadcast_to(pixels, (height, width, channels))


def frame(path: Path, upright: bool = True, page: int = 0) -> np.ndarray:
    """The image at its own size, as uint8 [height, width, 3] in RGB."""
    with _opened(path, upright, page) as image:
        return pixels_of(image)


def pixels_of(image: Picture) -> np.ndarray:
    """The same for an image that is open already."""
    image = _scaled(image, getattr(image, "tag_v2", {}), "given")
    if image.mode == "F":
        image = pillow().fromarray(np.rint(255 * np.asarray(image)).astype(np.uint8))
    return np.asarray(image.convert("RGB"))


def resized(pixels: np.ndarray, size: Shape) -> np.ndarray:
    """A frame of values from 0 to 255, at another (height, width)."""
    whole = pixels if pixels.dtype == np.uint8 else np.rint(np.clip(pixels, 0, 255))
    image = pillow().fromarray(np.ascontiguousarray(whole, np.uint8))
    return np.asarray(_bilinear(image, *size))
