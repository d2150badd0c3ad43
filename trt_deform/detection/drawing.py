"""Boxes, names, scores, masks and keypoints, drawn on a frame."""

from __future__ import annotations

import colorsys
import functools
import struct
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator

import numpy as np

from trt_deform.errors import InputError, raise_if_exhausted
from trt_deform.formats import drawn, images

from .detections import Detections

if TYPE_CHECKING:
    from PIL import ImageDraw, ImageFont

_GOLDEN = 0.618  # of a turn, which keeps neighbouring labels' hues far apart
_LEAST_CONFIDENCE = 0.5  # of a keypoint that is drawn
#: Seventeen keypoints are taken for COCO's person, whose limbs join these.
_PERSON = 17
_LIMBS = ((15, 13, 11, 12, 14, 16), (9, 7, 5, 6, 8, 10), (11, 5, 3, 1, 0, 2, 4, 6, 12), (1, 2))


def colour(label: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * _GOLDEN % 1, 0.6, 1))


@functools.lru_cache(maxsize=8)
def _font(size: int) -> ImageFont.ImageFont | ImageFont.FreeTypeFont:
    from PIL import ImageFont

    try:
        return ImageFont.load_default(size)
    except TypeError:  # JetPack's Pillow has one size
        return ImageFont.load_default()


def visible(boxes: np.ndarray, height: int, width: int) -> list[list[int]]:
    """Whole pixels within the frame: not every model clips its boxes, or orders their corners."""
    inside = np.clip(np.nan_to_num(boxes).round(), 0, [width - 1, height - 1] * 2).astype(int)
    return list(np.sort(inside.reshape(-1, 2, 2), axis=1).reshape(-1, 4).tolist())


def draw(frame: np.ndarray, found: Detections) -> np.ndarray:
    """A copy of an RGB frame, with the best boxes on top."""
    pillow = images.pillow()
    picture = pillow.fromarray(np.ascontiguousarray(frame))
    from PIL import ImageDraw

    for index in reversed(range(len(found) * found.has_masks)):
        (y, x), pixels = found.mask_window(index)
        if pixels.size:
            half = pillow.fromarray(pixels * np.uint8(128))
            picture.paste(
                colour(int(found.labels[index])), (x.start, y.start, x.stop, y.stop), half
            )
    pen, side = ImageDraw.Draw(picture), max(picture.size)
    size, width = max(side // 64, 11), max(side // 320, 1)
    font = _font(size)
    for points, label in zip(() if found.keypoints is None else found.keypoints, found.labels):
        _draw_points(pen, points, picture.size, colour(int(label)), width)
    boxes = visible(found.boxes, *frame.shape[:2])
    rows = zip(boxes, found.scores.tolist(), found.labels.tolist(), found.names)
    for (x1, y1, x2, y2), score, label, name in reversed(list(rows)):
        pen.rectangle((x1, y1, x2, y2), outline=colour(label), width=width)
        # Pillow's own fonts have only Latin letters.
        text = f"{name if name.isascii() and name.isprintable() else label} {score:.2f}"
        length = font.getmask(text).size[0] + 4
        left, top = max(min(x1, picture.width - length), 0), max(y1 - size - 3, 0)
        pen.rectangle((left, top, left + length, top + size + 3), fill=colour(label))
        pen.text((left + 2, top), text, fill=(0, 0, 0), font=font)
    return np.asarray(picture)


def _draw_points(
    pen: ImageDraw.ImageDraw,
    points: np.ndarray,
    extent: tuple[int, int],
    ink: tuple[int, ...],
    width: int,
) -> None:
    shown = {
        number: (x, y)
        for number, (x, y, confidence) in enumerate(points.tolist())
        if confidence >= _LEAST_CONFIDENCE and 0 <= x <= extent[0] and 0 <= y <= extent[1]
    }
    for chain in _LIMBS if len(points) == _PERSON else ():
        for ends in zip(chain, chain[1:]):
            if shown.keys() >= set(ends):
                pen.line([shown[end] for end in ends], ink, width)
    radius = width + 2
    for x, y in shown.values():
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), ink, (0, 0, 0))


@contextmanager
def writing(path: Path, tidy: bool = True) -> Iterator[Callable[[np.ndarray, float], None]]:
    """A function that adds a page, shown for some milliseconds. Only TIFF and GIF take several."""
    form, pillow = images.format_of(path), images.pillow()
    from PIL.TiffImagePlugin import AppendingTiffWriter

    with drawn.writing(path, tidy=tidy) as scratch, open(scratch, "w+b") as file:
        tiff = AppendingTiffWriter(file) if form == "TIFF" else None
        pages, durations = [], []

        def add(pixels: np.ndarray, duration: float) -> None:
            page = pillow.fromarray(pixels)
            if tiff:  # page by page: a stack need not fit in memory
                with _reported(path):
                    page.save(tiff, form)
                    tiff.newFrame()
            else:
                pages.append(page.quantize() if form == "GIF" else page)
                durations.append(duration)

        yield add
        with _reported(path):
            if len(pages) > 1:
                rest = pages[1:]
                pages[0].save(file, form, save_all=True, append_images=rest, duration=durations)
            elif pages:
                pages[0].save(file, form, quality=90)


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, struct.error) as error:  # such as a size that it cannot hold
        raise_if_exhausted(error, f"Cannot write {path}")
        raise InputError(f"Cannot write {path}: {error}.", "Name another kind of file.") from error
