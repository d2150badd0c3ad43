"""Telling, from a network's outputs on an example, which head it has and where its parts are."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Mapping, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats.detector import HEADS, Description
from trt_deform.formats.shapes import spell

from .settings import Settings

Arrays = Mapping[str, np.ndarray]

_DETR = (("logits", "pred_logits", "labels", "scores"), ("pred_boxes", "boxes", "dets"))
_CENTERNET = (("heatmap", "hm", "heat"), ("size", "wh"), ("shift", "reg", "offset"))
#: Boxes in units of the image stay below this, and boxes in pixels do not.
_RELATIVE = 2
_NMS = {"yolo": 0.7, "yolov5": 0.45}


@dataclass(frozen=True)
class Head:
    """How to read a network's outputs."""

    kind: str
    #: Scores and boxes; a heat map, sizes and perhaps shifts; or one table of rows.
    outputs: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    #: The number of classes, or 0 if the network chooses the labels itself.
    classes: int
    #: Whether its scores have yet to go through a sigmoid.
    logits: bool = False
    #: Whether its table has a column for each box.
    turned: bool = False

    @property
    def places(self) -> int:
        """The number of its queries, cells or rows."""
        shape = self.shapes[0]
        return shape[2] * shape[3] if self.kind == "centernet" else shape[1 + self.turned]

    @property
    def choices(self) -> int:
        """The number of boxes that it offers."""
        return self.places * (self.classes if self.kind in ("detr", "centernet") else 1)


def find(runs: Sequence[Arrays], settings: Settings) -> Head:
    outputs = {name: np.concatenate([np.atleast_1d(run[name]) for run in runs]) for name in runs[0]}
    kind, known = settings.fields.get("head", ""), len(settings.fields.get("classes", ()))
    if missing := [name for name in settings.outputs if name not in outputs]:
        raise _unclear(f"The network has no output {missing[0]!r}", runs[0])
    usable = {
        name: outputs[name]
        for name in settings.outputs or outputs
        if outputs[name].dtype.kind == "f" and len(outputs[name]) == len(runs)
    }
    head = None
    if kind in ("", "detr", "detr-softmax"):
        head = _detr(usable, kind, known, bool(settings.outputs))
    if not head and kind != "centernet":
        head = _table(usable, kind, known)
    if not head and kind in ("", "centernet"):
        head = _centernet(usable, bool(settings.outputs))
    if not head:
        raise _unclear(f"The network's outputs are not those of {kind or 'a known'} head", runs[0])
    return replace(head, shapes=tuple(runs[0][name].shape for name in head.outputs))


def described(
    head: Head, steps: Description, settings: Settings, runs: Sequence[Arrays]
) -> Description:
    given = settings.fields
    count = head.classes or 1 + int(max(run[head.outputs[0]][..., 5].max() for run in runs))
    names = list(given.get("classes") or map(str, range(count)))
    if head.kind == "detr" and len(names) == count - 1:  # RF-DETR has a class that it never uses
        names.append(str(count - 1))
    if len(names) < count or (head.classes and len(names) > count):
        raise InputError(
            f"There are {len(names)} class names, but the {head.kind} head has {count} classes.",
            "Give one name for each class, or name the right head.",
        )
    usual = 100 if head.kind == "centernet" else min(head.places, 300)
    return replace(
        steps,
        head=head.kind,
        classes=tuple(names),
        iou=given.get("iou", _NMS.get(head.kind)),
        max_detections=min(given.get("max_detections", usual), head.choices),
    )


def _unclear(cause: str, outputs: Arrays) -> InputError:
    listed = ", ".join(f"{name} {spell(array.shape)}" for name, array in outputs.items())
    return InputError(
        f"{cause}. It has {listed}.",
        f"Name the head ({', '.join(HEADS)}) and the outputs that it reads, with --head and "
        "--outputs; docs/detection.md gives their layouts.",
    )


def _named(outputs: Arrays, roles: Sequence[Sequence[str]]) -> list[str]:
    """As many of the roles as have an output of a usual name, from the first on."""
    found: list[str] = []
    for names in roles:
        if not (name := next((name for name in names if name in outputs), "")):
            break
        found.append(name)
    return found


def _are_scores(array: np.ndarray) -> bool:
    return bool(((array >= 0) & (array <= 1)).all())


def _detr(outputs: Arrays, kind: str, known: int, in_order: bool) -> Head | None:
    tables = {name: array for name, array in outputs.items() if array.ndim == 3}
    names = list(tables) if in_order else _named(tables, _DETR)
    if len(names) != 2 and (len(tables) == 2 or not _table(outputs, kind, known)):
        names = list(tables)[:2]
    for scores, boxes in (names, names[::-1]) if len(names) == 2 else ():
        logits, places = tables[scores], tables[boxes]
        if places.shape == (*logits.shape[:2], 4) and _are_scores(places):
            columns = logits.shape[2]
            # Most queries find nothing, which only a softmax says with a positive logit.
            empty = (logits.argmax(2) == columns - 1) & (logits[..., -1] > 0)
            softmax = columns > 1 and known != columns and empty.mean() >= 0.5
            kind = kind or ("detr-softmax" if softmax else "detr")
            count = columns - (kind == "detr-softmax")
            return (
                Head(kind, (scores, boxes), (), count, not _are_scores(logits)) if count else None
            )
    return None


def _table(outputs: Arrays, kind: str, known: int) -> Head | None:
    """The first output, as ultralytics' models have it."""
    name, table = next(iter(outputs.items()), ("", np.zeros(0)))
    if table.ndim != 3 or kind == "detr-softmax":
        return None
    for turned in (True, False) if table.shape[1] < table.shape[2] else (False, True):
        rows = table.swapaxes(1, 2) if turned else table
        scores, family = rows[..., 4:], "detr" if rows[..., :4].max() < _RELATIVE else "yolo"
        columns = scores.shape[2]
        if columns == 2 and not turned and kind in ("", f"{family}-end2end"):
            labels = scores[..., 1]
            if _are_scores(scores[..., 0]) and (labels == abs(labels.round())).all():
                return Head(f"{family}-end2end", (name,), (), 0)
        if columns and _are_scores(scores) and kind in ("", family, f"{family}v5"):
            objectness = family == "yolo" and not turned and columns > 1 and known != columns
            kind = kind or ("yolov5" if objectness else family)
            count = columns - (kind == "yolov5")
            return Head(kind, (name,), (), count, turned=turned) if count else None
    return None


def _centernet(outputs: Arrays, in_order: bool) -> Head | None:
    maps = {name: array for name, array in outputs.items() if array.ndim == 4}
    names = _named(maps, _CENTERNET)
    if in_order or len(names) < 2 or (len(names) == 2 and len(maps) == 3):
        names = list(maps) if in_order or len(names) < 2 else [*names, *maps.keys() - set(names)]
    if len(names) not in (2, 3):
        return None
    heat, *others = (maps[name] for name in names)
    if any(other.shape[1:] != (2, *heat.shape[2:]) for other in others):
        return None
    return Head("centernet", tuple(names), (), heat.shape[1], not _are_scores(heat))
