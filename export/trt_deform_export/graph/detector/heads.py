"""Recognising a network's detection head, and the role of each output, from results on frames.

Each layout yields the heads that the outputs allow. One is taken only if it is the only candidate.
"""

from __future__ import annotations

import math
import re
import shlex
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats.detector import EMBEDDINGS, Description
from trt_deform.formats.shapes import spell
from trt_deform.operators.arithmetic import overlaps
from trt_deform.operators.decode import HEADS

from .settings import Settings
from .source import Fields, Size, unsupported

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


class Extra(NamedTuple):
    """Where the network has something for each of the head's rows."""

    output: str
    #: That of one row's values.
    shape: tuple[int, ...]
    #: How many numbers the output has for each row.
    width: int
    #: Whether it has them along its second axis, as a map or a transposed table has.
    transposed: bool = False
    #: The first of those numbers that belong to this.
    start: int = 0
    #: Whether its confidences have yet to go through a sigmoid.
    logits: bool = False

    def of(self, array: np.ndarray) -> np.ndarray:
        """[N, rows, *shape], from the output."""
        if self.transposed:
            array = array.reshape(len(array), self.width, -1).swapaxes(1, 2)
        rows = array.reshape(len(array), -1, self.width)[..., self.start :]
        return rows[..., : math.prod(self.shape)].reshape(*rows.shape[:2], *self.shape)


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
    #: How many of its table's last columns belong to its extras.
    trailing: int = 0
    #: What comes with a box, under the keys of `Extras` or a name of its own.
    extras: Mapping[str, Extra] = field(default_factory=dict)
    #: Whether its second output's negative sizes count as 0.
    clamped: bool = False
    #: If its second output has masks in place of boxes, the size at which those are measured.
    grid: tuple[int, ...] = ()

    @property
    def reads(self) -> tuple[str, ...]:
        """Its outputs, and those of its extras."""
        return (*self.outputs, *(extra.output for extra in self.extras.values()))

    @property
    def has_directions(self) -> bool:
        """Whether its embeddings are scaled to a length of 1, as FairMOT's tracker takes them."""
        return self.kind == "centernet" and EMBEDDINGS in self.extras

    @property
    def has_sides(self) -> bool:
        """Whether its size map has the distances to a box's four sides, as FairMOT's has."""
        return self.kind == "centernet" and any(shape[1] == 4 for shape in self.shapes[1:2])

    def unit(self, size: Size) -> np.ndarray:
        """The width and the height of its boxes' unit, in the pixels of a network of that size."""
        if self.kind.startswith("yolo"):
            return np.ones(2)
        return np.divide(size, self.shapes[0][2:] if self.kind == "centernet" else 1)[::-1]

    @property
    def places(self) -> int:
        """The number of its queries, cells or rows."""
        shape = self.shapes[0]
        return shape[2] * shape[3] if self.kind == "centernet" else shape[1 + self.transposed]

    @property
    def choices(self) -> int:
        """The number of boxes that it predicts, before the threshold, top-k and NMS."""
        return self.places * (self.classes if self.kind in ("detr", "centernet") else 1)


def results(runs: Sequence[Arrays], settings: Settings) -> dict[str, np.ndarray]:
    """The outputs that do not serve only training, with the frames of all runs as one batch."""
    if missing := [name for name in settings.outputs if name not in runs[0]]:
        raise unclear(f"The network has no output {missing[0]!r}", runs[0])
    asked = [*settings.outputs, *settings.extras.values()]
    return {
        name: np.concatenate([run[name] for run in runs]) if x.shape[:1] == (1,) else x.ravel()
        for name, x in runs[0].items()
        if name in asked or not re.fullmatch(settings.source.training_outputs, name)
    }


def find(
    runs: Sequence[Arrays], free: Arrays, settings: Settings, size: Size, cuts: Sequence[int]
) -> Head:
    """The head of a network of that size, among those of its `results` that are `free`.

    `cuts` are the numbers of a table's last columns that may be its extras, the likeliest first.
    """
    source, kinds = settings.source, settings.heads
    chosen = settings.outputs or (source.outputs if set(source.outputs) <= {*free} else ())
    usable = {n: free[n] for n in chosen or free if n in free and free[n].dtype.kind == "f"}
    tables, maps = ({n: x for n, x in usable.items() if x.ndim == rank} for rank in (3, 4))
    candidates = [*_queries(tables, bool(chosen), kinds)]
    in_tables = next(filter(None, ([*_tables(tables, size, kinds, cut)] for cut in cuts)), [])
    candidates = candidates or [*in_tables, *_maps(maps, bool(chosen))]
    candidates = [each for each in candidates if not kinds or each.kind in kinds]
    candidates = [replace(h, shapes=tuple(runs[0][n].shape for n in h.outputs)) for h in candidates]
    counts = {len(names) for names in settings.names}
    candidates = [each for each in candidates if each.classes in counts] or candidates
    candidates = [each for each in candidates if each.places >= each.classes] or candidates
    if not candidates:
        _refuse_other_tasks(free, tables, size)
        kind = " or ".join(kinds) or "a known"
        raise unclear(f"The network's outputs are not those of {kind} head", runs[0])
    if len(candidates) > 1:
        choices = "".join(f"\n  {options(each)}{_meaning(each)}" for each in candidates)
        raise unclear("The network's outputs can be read in several ways", runs[0], choices)
    (head,) = candidates
    if head.doubt and not kinds:
        choice = f"\n  {options(head)}"
        raise unclear(f"The head cannot be told from the outputs: {head.doubt}", runs[0], choice)
    _check_nms(head, usable, settings, size)
    # A size is an exponential times a reference box's, so its sign is the same on every frame.
    negative = len(head.outputs) == 2 and (usable[head.outputs[1]][..., 2:] < 0).any()
    return replace(head, clamped=source.clamps_sizes and bool(negative))


def _refuse_other_tasks(outputs: Arrays, tables: Arrays, size: Size) -> None:
    """For a network that has no head: by name, where its outputs tell what it gives."""
    turned = {name: tables[name].swapaxes(1, 2) for name in tables}
    for name, rows in [*tables.items(), *turned.items()]:
        beside = [x for n, x in tables.items() if n != name and x.shape[1] == rows.shape[1]]
        angled = rows.shape[1] > rows.shape[2] > 4 and abs(rows[..., -1]).max() <= 2 * math.pi
        alone = angled and rows.shape[2] == 5 and beside and not are_scores(rows[..., 4])
        if alone or (angled and any(_tables({name: rows}, size, (), 1))):
            raise unsupported("rotated boxes")
    shapes = {x.shape[1:] for x in outputs.values()}
    strides = [np.divide(size, shape[-2:]) for shape in shapes if len(shape) in (2, 3)]
    if len(shapes) == len(strides) == 1 and strides[0][0] == strides[0][1] == round(strides[0][0]):
        raise unsupported("a semantic map, or another map of the image")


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


def options(head: Head) -> str:
    return f"--head {head.kind} --outputs {shlex.quote(','.join(head.outputs))}"


def _meaning(head: Head) -> str:
    if head.kind == "centernet":
        return f"   (sizes in {head.outputs[1]})"
    return f"   ({head.classes} classes)" if head.classes else ""


def unclear(cause: str, outputs: Arrays, choices: str = "") -> InputError:
    listed = ", ".join(f"{name} {spell(array.shape)}" for name, array in outputs.items())
    return InputError(
        f"{cause}. It has {listed}.",
        f"Name the head ({', '.join(HEADS)}) and the outputs that it reads, with --head and "
        f"--outputs, and a table's further columns with --extras; docs/detection.md gives their "
        f"layouts.{choices and ' If it fits:'}{choices}",
    )


def key_of(name: str) -> str:
    """An output's name in small letters, without the prefix of a dict that came in a list."""
    return re.sub(r"^output_\d+_", "", name.lower())


def _named(outputs: Arrays, roles: Sequence[Sequence[str]]) -> list[str]:
    """The output of a usual name for each role, or "" if there is none."""
    found = [[name for name in outputs if key_of(name) in names] for names in roles]
    # One key in several dicts is that of several stages or levels.
    return [each[0] if each and len({*map(key_of, each)}) == len(each) else "" for each in found]


def are_scores(array: np.ndarray) -> bool:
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
        relative = np.median(abs(places)) < 1 if in_order or by_name else are_scores(places)
        if places.shape != (*logits.shape[:2], 4) or not relative:
            continue
        columns, raw = logits.shape[2], not are_scores(logits)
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


def _tables(tables: Arrays, size: Size, kinds: Sequence[str], cut: int) -> Iterator[Head]:
    """Boxes, scores and `cut` more numbers in one output, with a row or a column for each box."""
    for name, table in tables.items():
        for transposed in (False, True):
            rows = table.swapaxes(1, 2) if transposed else table
            if (own := rows.shape[2] - cut) > 4:
                head = Head("", (name,), (), 0, transposed=transposed, trailing=cut)
                yield from _rows(head, rows[..., :own], size, kinds)


def _rows(head: Head, rows: np.ndarray, size: Size, kinds: Sequence[str]) -> Iterator[Head]:
    boxes, scores, columns = rows[..., :4], rows[..., 4:], rows.shape[2] - 4
    families = ["detr" if boxes.max() < _RELATIVE else "yolo"]
    doubt = _doubt_about_centres(boxes[rows.any(2)]) if rows.any() else ""
    if not rows.any():
        families, doubt = ["yolo", "detr"], "the table holds only zeros on these frames"
    labels = scores[..., -1]
    labelled = columns == 2 and not head.transposed and (labels == abs(labels.round())).all()
    for family in families:
        if labelled and are_scores(scores[..., 0]):
            own = doubt
            if family == "yolo" and rows.any():
                own = "" if (boxes[..., 2:] >= boxes[..., :2]).all() else "its boxes are no corners"
            if (np.diff(scores[..., 0]) > 0).any():
                own = "its rows are not best first, so they may still need NMS (--iou)"
            yield replace(head, kind=f"{family}-end2end", doubt=own)
        if not are_scores(scores) or (labelled and (not kinds or f"{family}-end2end" in kinds)):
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
            f"Give {options(head)} --iou 0.7; or --iou 1, if the rows are final.",
        )


def _maps(maps: Arrays, in_order: bool) -> Iterator[Head]:
    """A heat map, sizes and perhaps shifts. Without names, only the values tell them apart."""
    named = [""] * 3 if in_order else _named(maps, _CENTERNET)
    shaped = sum(x.shape[1] == 2 for name, x in maps.items() if name not in named)
    count = 3 if all(named) else 2 if all(named[:2]) and not shaped else min(len(maps), 3)
    for names in [tuple(maps)] if in_order else permutations(maps, count):
        if len(names) not in (2, 3) or any(
            n and n not in names[i : i + 1] for i, n in enumerate(named)
        ):
            continue
        heat, *others = (maps[name] for name in names)
        widths = [2 + 2 * (others[0].shape[1] == 4 and (in_order or bool(named[1]))), 2]
        if any(x.shape[1:] != (width, *heat.shape[2:]) for x, width in zip(others, widths)):
            continue
        if not in_order and not any(named[1:]):
            small = [_within_a_cell(other) for other in others]
            if small == [True, False] or (small == [True] and not named[0]):
                continue
        doubt = "its sizes may be two for each class" * (widths[0] == 4 and heat.shape[1] == 2)
        yield Head("centernet", names, (), heat.shape[1], not are_scores(heat), doubt=doubt)


def _within_a_cell(values: np.ndarray) -> bool:
    """As shifts are, give or take a cell, and sizes are not."""
    return bool(np.percentile(abs(values - 0.5), 95) < 1.5)
