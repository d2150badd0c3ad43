"""Recognising a network's detection head, and the role of each output, from results on frames.

Each layout yields the heads that the outputs allow. One is taken only if it is the only candidate.
"""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Iterator, Mapping, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats.detector import Description
from trt_deform.formats.shapes import spell
from trt_deform.operators.arithmetic import overlaps
from trt_deform.operators.decode import HEADS

from .settings import Settings
from .source import Fields, Size

Arrays = Mapping[str, np.ndarray]

_DETR = (("logits", "pred_logits", "labels", "scores"), ("pred_boxes", "boxes", "dets"))
_CENTERNET = (("heatmap", "hm", "heat"), ("size", "wh"), ("shift", "reg", "offset"))
#: Boxes in units of the image stay below this, and boxes in pixels do not.
_RELATIVE = 2
_NMS = {"yolo": 0.7, "yolov5": 0.45}
#: No network has more queries, or keeps more rows after its own NMS.
_MOST_QUERIES = 1000
#: The strides of the usual pyramids of anchors.
_PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


@dataclass(frozen=True)
class Head:
    """A detection head: how to read a network's outputs."""

    kind: str
    #: Scores and boxes; a heat map, sizes and perhaps shifts; or one table of rows.
    outputs: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    #: The number of classes, or 0 if the network chooses the labels itself.
    classes: int
    #: Whether its scores have yet to go through a sigmoid.
    logits: bool = False
    #: Whether its table has a column for each box, and not a row.
    transposed: bool = False
    #: Why the outputs alone do not prove that this is the head; empty if they do.
    doubt: str = ""

    @property
    def places(self) -> int:
        """The number of its queries, cells or rows."""
        shape = self.shapes[0]
        return shape[2] * shape[3] if self.kind == "centernet" else shape[1 + self.transposed]

    @property
    def choices(self) -> int:
        """The number of boxes that it predicts, before the threshold, top-k and NMS."""
        return self.places * (self.classes if self.kind in ("detr", "centernet") else 1)


def find(runs: Sequence[Arrays], settings: Settings, size: Size) -> Head:
    """The head of a network of that size, which gave these outputs on some frames."""
    if missing := [name for name in settings.outputs if name not in runs[0]]:
        raise _unclear(f"The network has no output {missing[0]!r}", runs[0])
    source, kinds = settings.source, settings.heads
    results = [name for name in runs[0] if not re.fullmatch(source.training_outputs, name)]
    chosen = settings.outputs or (source.outputs if set(source.outputs) <= {*results} else ())
    usable = {
        name: np.concatenate([run[name] for run in runs])
        for name in chosen or results
        if runs[0][name].dtype.kind == "f" and runs[0][name].shape[:1] == (1,)
    }
    tables, maps = ({n: x for n, x in usable.items() if x.ndim == rank} for rank in (3, 4))
    candidates = [*_queries(tables, bool(chosen), kinds)]
    candidates = candidates or [*_tables(tables, size, kinds), *_maps(maps, bool(chosen))]
    candidates = [each for each in candidates if not kinds or each.kind in kinds]
    candidates = [replace(h, shapes=tuple(runs[0][n].shape for n in h.outputs)) for h in candidates]
    counts = {len(names) for names in settings.names}
    candidates = [each for each in candidates if each.classes in counts] or candidates
    candidates = [each for each in candidates if each.places >= each.classes] or candidates
    if not candidates:
        kind = " or ".join(kinds) or "a known"
        raise _unclear(f"The network's outputs are not those of {kind} head", runs[0])
    if len(candidates) > 1:
        choices = "".join(f"\n  {_options(each)}{_meaning(each)}" for each in candidates)
        raise _unclear("The network's outputs can be read in several ways", runs[0], choices)
    (head,) = candidates
    if head.doubt and not kinds:
        choice = f"\n  {_options(head)}"
        raise _unclear(f"The head cannot be told from the outputs: {head.doubt}", runs[0], choice)
    _check_nms(head, usable, settings, size)
    if unread := [name for name in settings.outputs or results if name not in head.outputs]:
        raise InputError(
            f"The {head.kind} head does not read the network's {', '.join(unread)}, and a whole "
            "detector gives only boxes.",
            f"To leave them out, give {_options(head)}. To keep them, leave out --detector.",
        )
    return head


def described(
    head: Head, config: Description, settings: Settings, runs: Sequence[Arrays]
) -> Description:
    """`config`, completed with the class names and the decoding settings."""
    count = head.classes or 1 + int(max(run[head.outputs[0]][..., 5].max() for run in runs))
    choices = [list(names) for names in settings.names] or [list(map(str, range(count)))]
    if settings.source.spare_label:
        choices += [[*names, str(len(names))] for names in choices]
    matching = [n for n in choices if len(n) == count or (not head.classes and len(n) > count)]
    if not matching or (len(matching) > 1 and not head.classes):
        raise InputError(
            f"There are {len(choices[0])} class names, but the {head.kind} head has "
            f"{'' if head.classes else 'at least '}{count} classes.",
            "Give --classes one name for each, from label 0 on and for unused ones too; or name "
            "the right head with --head.",
        )
    return decoding(head, replace(config, classes=tuple(matching[0])), settings.fields)


def decoding(head: Head, config: Description, fields: Fields) -> Description:
    """`config` with the head, and the NMS and top-k settings of `fields` or else the head's own."""
    usual = 100 if head.kind == "centernet" else min(head.places, 300)
    return replace(
        config,
        head=head.kind,
        iou=fields.get("iou", _NMS.get(head.kind)),
        clip=fields.get("clip", Description.clip),
        max_detections=min(fields.get("max_detections", usual), head.choices),
    )


def _options(head: Head) -> str:
    return f"--head {head.kind} --outputs {shlex.quote(','.join(head.outputs))}"


def _meaning(head: Head) -> str:
    if head.kind == "centernet":
        return f"   (sizes in {head.outputs[1]})"
    return f"   ({head.classes} classes)" if head.classes else ""


def _unclear(cause: str, outputs: Arrays, choices: str = "") -> InputError:
    listed = ", ".join(f"{name} {spell(array.shape)}" for name, array in outputs.items())
    return InputError(
        f"{cause}. It has {listed}.",
        f"Name the head ({', '.join(HEADS)}) and the outputs that it reads, with --head and "
        f"--outputs; docs/detection.md gives their layouts.{choices and ' If it fits:'}{choices}",
    )


def _named(outputs: Arrays, roles: Sequence[Sequence[str]]) -> list[str]:
    """The output of a usual name for each role, or "" if there is none."""
    return [next((name for name in outputs if name.lower() in names), "") for names in roles]


def _are_scores(array: np.ndarray) -> bool:
    return bool(((array >= 0) & (array <= 1)).all())


def _doubt_about_centres(boxes: np.ndarray) -> str:
    """Why the boxes may not be (cx, cy, w, h). In corners, the second pair is always the larger."""
    first, second = np.split(np.unique(boxes.reshape(-1, 4), axis=0), 2, 1)
    if (second < 0).mean() > 0.25:
        return "its boxes have negative sizes"
    spread = len(first) >= 10 and np.ptp(first, axis=0).min() > second.max() / 4
    return "its boxes may be corners" if spread and (second >= first).all() else ""


def _queries(tables: Arrays, in_order: bool, kinds: Sequence[str]) -> Iterator[Head]:
    """Scores and boxes as two outputs."""
    named = _named(tables, _DETR)
    by_name = all(named) and not in_order
    for scores, boxes in [named] if by_name else permutations(tables, 2):
        logits, places = tables[scores], tables[boxes]
        # Some box heads have no sigmoid, and reach a little beyond the image.
        relative = np.median(abs(places)) < 1 if in_order or by_name else _are_scores(places)
        if places.shape != (*logits.shape[:2], 4) or not relative:
            continue
        columns, raw = logits.shape[2], not _are_scores(logits)
        # Most queries find nothing, which only a softmax says with a positive last logit.
        empty = (logits.argmax(2) == columns - 1) & (logits[..., -1] > 0)
        softmax = empty.mean() >= 0.5 if raw else np.allclose(logits.sum(2), 1, atol=1e-2)
        likely = "detr-softmax" if softmax and columns > 1 else "detr"
        head = Head(likely, (scores, boxes), (), 0, raw, doubt=_doubt_about_centres(places))
        for kind, count in (("detr", columns), ("detr-softmax", columns - 1)):
            if count and kind in (kinds or [likely]):
                yield replace(head, kind=kind, classes=count)
        if in_order:
            return


def _tables(tables: Arrays, size: Size, kinds: Sequence[str]) -> Iterator[Head]:
    """Boxes and scores in one output, with a row or a column for each box."""
    for name, table in tables.items():
        for transposed in (False, True):
            rows = table.swapaxes(1, 2) if transposed else table
            if rows.shape[2] > 4:
                yield from _rows(Head("", (name,), (), 0, transposed=transposed), rows, size, kinds)


def _rows(head: Head, rows: np.ndarray, size: Size, kinds: Sequence[str]) -> Iterator[Head]:
    boxes, scores, columns = rows[..., :4], rows[..., 4:], rows.shape[2] - 4
    families = ["detr" if boxes.max() < _RELATIVE else "yolo"]
    doubt = _doubt_about_centres(boxes[rows.any(2)]) if rows.any() else ""
    if not rows.any():
        families, doubt = ["yolo", "detr"], "the table holds only zeros on these frames"
    labels = scores[..., -1]
    labelled = columns == 2 and not head.transposed and (labels == abs(labels.round())).all()
    for family in families:
        if labelled and _are_scores(scores[..., 0]):
            own = doubt
            if family == "yolo" and rows.any():
                own = "" if (boxes[..., 2:] >= boxes[..., :2]).all() else "its boxes are no corners"
            if (np.diff(scores[..., 0]) > 0).any():
                own = "its rows are not best first, so they may still need NMS (--iou)"
            yield replace(head, kind=f"{family}-end2end", doubt=own)
        if not _are_scores(scores) or (labelled and (not kinds or f"{family}-end2end" in kinds)):
            continue
        if family == "detr" and (head.transposed or _has_anchors(rows.shape[1], size)):
            doubt = doubt or "it may have a row for each anchor, and need NMS (--iou)"
        yield replace(head, kind=family, classes=columns, doubt=doubt)
        if family == "yolo" and columns > 1 and (not head.transposed or "yolov5" in kinds):
            yield replace(head, kind="yolov5", classes=columns - 1, doubt=doubt)


def _has_anchors(rows: int, size: Size) -> bool:
    cells = [sum(-(-size[0] // s) * -(-size[1] // s) for s in strides) for strides in _PYRAMIDS]
    return rows > _MOST_QUERIES or any(rows in (count, 3 * count) for count in cells)


def _check_nms(head: Head, outputs: Arrays, settings: Settings, size: Size) -> None:
    """Refuse to take rows as final where each object has several."""
    if head.kind in _NMS or len(head.outputs) > 1 or "iou" in settings.fields:
        return
    if head.kind in settings.source.heads:
        return
    repeats = False
    for rows in outputs[head.outputs[0]][:, :_MOST_QUERIES] if head.kind == "yolo-end2end" else ():
        rows = rows[rows[:, 4] > 0.25]
        same = (overlaps(rows[:, :4], rows[:, :4]) > 0.7) & (rows[:, None, 5] == rows[:, 5])
        repeats |= bool(np.triu(same, 1).any())
    if repeats or _has_anchors(head.places, size):
        raise InputError(
            f"The table {head.outputs[0]} seems to have a row for each anchor, and so several for "
            f"each object, but the {head.kind} head does no NMS.",
            f"Give {_options(head)} --iou 0.7; or --iou 1, if the rows are final.",
        )


def _maps(maps: Arrays, in_order: bool) -> Iterator[Head]:
    """A heat map, sizes and perhaps shifts. Without names, only the values tell them apart."""
    named = [""] * 3 if in_order else _named(maps, _CENTERNET)
    count = len(named) if all(named) else min(len(maps), 3)
    for names in [tuple(maps)] if in_order else permutations(maps, count):
        if len(names) not in (2, 3) or any(
            n and n not in names[i : i + 1] for i, n in enumerate(named)
        ):
            continue
        heat, *others = (maps[name] for name in names)
        if any(other.shape[1:] != (2, *heat.shape[2:]) for other in others):
            continue
        if not in_order and not any(named[1:]):
            small = [_within_a_cell(other) for other in others]
            if small == [True, False] or (small == [True] and not named[0]):
                continue
        yield Head("centernet", names, (), heat.shape[1], not _are_scores(heat))


def _within_a_cell(values: np.ndarray) -> bool:
    """As shifts are, give or take a cell, and sizes are not."""
    return bool(np.percentile(abs(values - 0.5), 95) < 1.5)
