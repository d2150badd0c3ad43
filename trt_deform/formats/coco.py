"""COCO's JSON: annotations as labelling tools save them, and detections."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from trt_deform.errors import InputError
from trt_deform.files import write_bytes

MAX_BYTES = 1 << 30
#: By this, a file of detections is told from annotations, which must never be overwritten.
_DESCRIPTION = "trt-deform detections"
VERSION = 2
_FORMAT = "Export the labels as COCO JSON, with `images`, `categories` and `annotations`."


class Box(NamedTuple):
    """`bbox` is (x, y, width, height). Only a detection has a score."""

    name: str
    bbox: tuple[float, ...]
    area: float
    crowd: bool = False
    score: float | None = None
    #: COCO's `segmentation` and `keypoints`, as they are stored. What uses them checks them.
    mask: Any = None
    keypoints: Any = None
    #: A detection's other outputs by name, such as its embedding.
    extras: Mapping[str, Any] | None = None


@dataclass
class Picture:
    """`size` is (height, width), if it is known; `frame` counts a video's, or a file's pages."""

    file_name: str
    size: tuple[int, int] | None = None
    boxes: list[Box] = field(default_factory=list)
    frame: int | None = None
    #: In a video: seconds from its first frame, and whether parts of this one may be wrong.
    time: float | None = None
    damaged: bool = False


@dataclass
class Dataset:
    """Classes go by name: ids differ from tool to tool."""

    pictures: list[Picture]
    classes: list[str]
    detections: bool = False
    #: Of detections, the score below which boxes were left out, if it is known.
    threshold: float | None = None


def read(path: Path) -> Dataset:
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise InputError(
                f"{path} has {size:,} bytes; the limit for annotations is {MAX_BYTES:,}.",
                "Measure on a part of the images.",
            )
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", _FORMAT) from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error}.", "Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}.", _FORMAT) from error
    where = "it"
    threshold = None
    try:
        if not isinstance(stored, dict) or not stored.get("images"):
            raise ValueError("no images are listed")
        names: dict[str, str] = {}
        pictures: dict[str, Picture] = {}
        categories = stored["categories"]
        for index, entry in enumerate(categories):
            where = f"categories[{index}]"
            _enter(names, entry, str(entry["name"]).strip())
        for index, entry in enumerate(stored["images"]):
            where = f"images[{index}]"
            _enter(pictures, entry, _picture(entry))
        for index, entry in enumerate(stored.get("annotations") or ()):
            where = f"annotations[{index}]"
            for key, known in (("image_id", pictures), ("category_id", names)):
                if _id(entry[key]) not in known:
                    raise ValueError(f"its {key} {entry[key]!r} is not listed")
            box = _box(entry, names[_id(entry["category_id"])])
            pictures[_id(entry["image_id"])].boxes.append(box)
        where, info = "info", stored.get("info")
        # Boxes that were added by hand have no score, and make the file one of annotations.
        scored = all(box.score is not None for p in pictures.values() for box in p.boxes)
        detections = scored and isinstance(info, dict) and info.get("description") == _DESCRIPTION
        if detections:
            threshold = _threshold(stored["info"])
    except (KeyError, ValueError, TypeError, AttributeError, OverflowError) as error:
        why = f"{where} has no {error}" if isinstance(error, KeyError) else f"in {where}, {error}"
        raise InputError(f"Cannot use {path} as annotations: {why}.", _FORMAT) from error
    classes = list(dict.fromkeys(names.values()))
    return Dataset(list(pictures.values()), classes, detections, threshold)


def _id(value: object) -> str:
    """7, 7.0 and "7" are the same."""
    return re.sub(r"^(\d+)\.0$", r"\1", str(value).strip())


def _enter(known: dict[str, Any], entry: Mapping[str, Any], value: object) -> None:
    """An entry may be repeated, as after merging files; its id may not stand for another."""
    if known.setdefault(_id(entry["id"]), value) != value:
        raise ValueError(f"the id {entry['id']!r} is used twice")


def _threshold(info: Mapping[str, Any]) -> float | None:
    if info["version"] not in range(1, VERSION + 1):
        raise ValueError(
            f"the version is {info['version']!r}; this trt-deform reads versions 1 to {VERSION}"
        )
    if info["version"] == 1:
        return None
    if not math.isfinite(threshold := float(info["threshold"])):
        raise ValueError(f"the threshold is {threshold}")
    return threshold


def _picture(entry: Mapping[str, Any]) -> Picture:
    height, width = (int(float(entry.get(side) or 0)) for side in ("height", "width"))
    name = entry.get("file_name") or entry.get("coco_url") or entry["file_name"]  # LVIS has a URL
    size = (height, width) if height > 0 and width > 0 else None
    frame = entry.get("frame")
    return Picture(str(name), size, frame=frame if type(frame) is int else None)


def _box(entry: Mapping[str, Any], name: str) -> Box:
    polygons = entry.get("segmentation")
    if not entry.get("bbox") and polygons and isinstance(polygons, list):
        xs, ys = ([float(v) for polygon in polygons for v in polygon[at::2]] for at in (0, 1))
        numbers = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    else:
        numbers = list(map(float, entry["bbox"]))
    if len(numbers) != 4 or not all(map(math.isfinite, numbers)):
        raise ValueError(f"the bbox {entry.get('bbox')!r} is not x, y, width and height")
    x, y, width, height = numbers
    # A box that was drawn upwards or to the left is saved by some tools with negative sides.
    bbox = min(x, x + width), min(y, y + height), abs(width), abs(height)
    if not all(map(math.isfinite, (*bbox, width * height))):
        raise ValueError(f"the bbox {numbers} is too large")
    area = _optional_number(entry.get("area") or None) or 0
    return Box(
        name,
        bbox,
        area if area > 0 else abs(width * height),
        _id(entry.get("iscrowd")).lower() in ("1", "true"),
        _optional_number(entry.get("score")),
        polygons or None,
        entry.get("keypoints") or None,
    )


def _optional_number(value: Any) -> float | None:
    """None also for NaN, which pandas writes for a missing value, and for infinity."""
    return None if value is None or not math.isfinite(float(value)) else float(value)


def boxes_of(
    corners: Iterable[Sequence[float]], scores: Iterable[float], names: Iterable[str]
) -> list[Box]:
    """From detections as (x1, y1, x2, y2)."""
    return [
        Box(name, (x1, y1, x2 - x1, y2 - y1), (x2 - x1) * (y2 - y1), score=score)
        for (x1, y1, x2, y2), score, name in zip(corners, scores, names)
    ]


def detections_text(found: Dataset) -> str:
    """A whole COCO file, whose `annotations` are also a list of results. Ids are labels."""
    ids = {name: label for label, name in reversed(list(enumerate(found.classes)))}
    images = []
    annotations: list[dict[str, object]] = []
    for number, picture in enumerate(found.pictures, 1):
        details = {
            **dict(zip(("height", "width"), picture.size or ())),
            "frame": picture.frame,
            "time": picture.time and round(picture.time, 6),
            "damaged": picture.damaged or None,
        }
        known = {key: value for key, value in details.items() if value is not None}
        images.append({"id": number, "file_name": picture.file_name, **known})
        for box in picture.boxes:
            if box.name not in ids:  # a label without a name is called by its number
                ids[box.name] = int(box.name)
            further = {"segmentation": box.mask, "keypoints": box.keypoints, "extras": box.extras}
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": ids[box.name],
                    "bbox": [round(value, 3) for value in box.bbox],
                    "area": round(box.area, 3),
                    "iscrowd": 0,
                    "score": round(box.score or 0, 6),
                    **{key: value for key, value in further.items() if value},
                }
            )
    categories = [{"id": ids[name], "name": name} for name in sorted(ids, key=ids.__getitem__)]
    info = {"description": _DESCRIPTION, "version": VERSION, "threshold": found.threshold or 0}
    return json.dumps(
        {"info": info, "images": images, "categories": categories, "annotations": annotations}
    )


def write_detections(path: Path, found: Dataset) -> None:
    write_bytes(path, f"{detections_text(found)}\n".encode())
