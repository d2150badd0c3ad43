"""Finding what comes with a box: masks, keypoints, embeddings, and any output with its own rows."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any, Mapping, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats.detector import (
    COEFFICIENTS,
    EMBEDDINGS,
    KEYPOINTS,
    OUTPUTS,
    PROTOTYPES,
    Description,
)
from trt_deform.formats.shapes import spell

from . import heads
from .heads import Arrays, Extra, Head
from .settings import Settings
from .source import HEAT, MASKS, SHIFT, Size, unsupported

#: The names that say by themselves what an output is.
_USUAL = {
    KEYPOINTS: "hps|kpts|(pred_)?keypoints",
    HEAT: "hm_hp",
    SHIFT: "hp_offset",
    EMBEDDINGS: "id|id_feature|reid|(pred_)?embeddings?",
    COEFFICIENTS: COEFFICIENTS,
    MASKS: "(.*_)?(masks?|protos?|prototypes)(_.*)?",
}
_ANGLES = "(pred_)?(ang|angles?|theta)"
_EXPECTED = {
    KEYPOINTS: "Px2 or Px3 numbers for each row, in the boxes' unit, or a map of 2P offsets",
    HEAT: "a map for each of a centernet head's keypoints",
    SHIFT: f"two maps, beside a {HEAT}",
    EMBEDDINGS: "a vector for each row",
    COEFFICIENTS: "a number for each row and prototype",
    MASKS: "a map for each query, or prototypes with coefficients",
}
#: The most prototypes that the runner's kernel takes.
MAX_PROTOTYPES = 1024


def find(runs: Sequence[Arrays], settings: Settings, size: Size) -> Head:
    """The head of a network of that size, with all that follows its boxes."""
    arrays = heads.results(runs, settings)
    named, columns = _stated(arrays, settings)
    stated = {*named, *columns}
    for role, usual in _USUAL.items():
        found = [n for n in arrays if re.fullmatch(usual, heads.key_of(n))]
        found = [name for name in found if name not in named.values()]
        if role not in stated and len(found) == 1 and found[0] not in settings.outputs[:1]:
            named[role] = found[0]
    maps = [name for name, x in arrays.items() if x.ndim == 4 and name not in named.values()]
    prototypes = named.get(MASKS) or (maps[0] if len(maps) == 1 else "")
    count = (
        arrays[prototypes].shape[1] if prototypes and COEFFICIENTS not in {*named, *columns} else 0
    )
    cuts = [cut := sum(map(math.prod, columns.values()))]
    if count and (MASKS in stated or _covers(arrays[prototypes], size)):
        cuts.insert(MASKS not in stated, cut + count)

    if prototypes and (settings.fields.get("masks") or {}).get("bounds"):
        head = _boxless(arrays, prototypes, settings)
    else:
        taken = {*named.values()} - {*settings.outputs[:2]}  # a head's scores can follow too
        free = {name: x for name, x in arrays.items() if name not in taken}
        head = heads.find(runs, free, settings, size, cuts)
    if head.trailing > cut:
        named[MASKS], columns = prototypes, {COEFFICIENTS: (count,), **columns}
    elif named.get(MASKS) == "":
        named[MASKS] = prototypes

    # With --outputs, the user's list is all that is kept.
    kept = {*settings.outputs, *(named.get(role) for role in settings.extras)}
    wanted = [name for name in arrays if name in kept or not settings.outputs]
    if settings.outputs and named.get(MASKS) not in kept:
        named.pop(COEFFICIENTS, None)
    extras = _of_columns(head, columns, arrays)
    for role, name in named.items():
        if name in wanted or not name:
            extras[role] = _of_output(role, name, head, arrays, role in stated, size)
    if MASKS not in extras and settings.outputs:
        extras.pop(COEFFICIENTS, None)
    read = replace(head, extras=extras).reads
    for name in (name for name in wanted if name not in read):
        extras[name] = _as_it_is(name, head, arrays, size)
    head = replace(head, extras=extras)
    _check(head, arrays)
    return head


def described(head: Head, config: Description, settings: Settings) -> Description:
    """`config` with the further outputs. Unless somebody says, masks are a YOLO's or a DETR's."""
    names = tuple(role for role in head.extras if role not in (MASKS, COEFFICIENTS, HEAT, SHIFT))
    steps: Any = settings.fields.get("masks")
    if MASKS not in head.extras:
        if settings.given.get("masks") is not None:
            raise InputError(
                "The detector's settings say how masks are made, but no output gives masks.",
                "Name it, with --extras masks=NAME.",
            )
        steps = None
    elif steps is None and COEFFICIENTS in head.extras:
        steps = {"crop": not head.kind.startswith("detr")}
    elif steps is None:
        steps = {"bias": 0.0 if head.extras[MASKS].logits else -0.5}
    return replace(config, masks=steps, extras=names)


def _stated(
    arrays: Arrays, settings: Settings
) -> tuple[dict[str, str], dict[str, tuple[int, ...]]]:
    """By their roles, the outputs that somebody named, and the shapes of a table's last columns."""
    named, columns = {}, {}
    for role, place in {**settings.source.extras, **settings.extras}.items():
        if not isinstance(place, str):
            place = spell(place)
        elif place in arrays or (not place and role == MASKS):
            named[role] = place
            continue
        if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)*", place) or role in (MASKS, HEAT, SHIFT):
            raise InputError(
                f"The network has no output {place!r} for the {role}. It has {', '.join(arrays)}.",
                "Give --extras its name, or the shape of a table's last columns, such as 17x3.",
            )
        columns[role] = tuple(map(int, place.split("x")))
    return named, columns


def _boxless(arrays: Arrays, masks: str, settings: Settings) -> Head:
    """Logits with a last class for "nothing", and a mask for each query."""
    rows = arrays[masks].shape[1]
    names = [name for name, x in arrays.items() if x.ndim == 3 and x.shape[1] == rows]
    names = [n for n in names if n in (settings.outputs or settings.source.outputs)] or names
    if len(names) != 1:
        raise heads.unclear("The queries' logits cannot be told among the outputs", arrays)
    shapes = tuple((1, *arrays[name].shape[1:]) for name in (names[0], masks))
    steps = settings.source.fields.get("masks") or settings.fields["masks"]
    grid = tuple(steps.get("grid") or shapes[1][2:])
    return Head("detr", (names[0], masks), shapes, shapes[0][2] - 1, grid=grid)


def _of_columns(
    head: Head, columns: Mapping[str, tuple[int, ...]], arrays: Arrays
) -> dict[str, Extra]:
    if columns and not head.trailing:
        raise InputError(
            f"The {head.kind} head has no table whose columns could be {', '.join(columns)}.",
            "Give --extras the name of an output.",
        )
    extras, table = {}, arrays[head.outputs[0]]
    width = table.shape[2 - head.transposed]
    start = width - head.trailing
    for role, shape in columns.items():
        extra = Extra(head.outputs[0], shape, width, head.transposed, start)
        extras[role], start = _with_role(role, extra, head, table), start + math.prod(shape)
    return extras


def _of_output(role: str, name: str, head: Head, arrays: Arrays, stated: bool, size: Size) -> Extra:
    if not name:
        raise _misfit(role, "The network has no single output of rank 4", "", head)
    array = arrays[name]
    if role == MASKS and array.ndim == 4 and (stated or _covers(array, size)):
        return Extra(name, array.shape[2:], array[0, 0].size, logits=not heads.are_scores(array))
    extra = _rows(name, array, head)
    if extra is None or role == MASKS:
        raise _misfit(role, f"The output {name} is {spell((1, *array.shape[1:]))}", name, head)
    return _with_role(role, extra, head, array)


def _rows(name: str, array: np.ndarray, head: Head) -> Extra | None:
    """The output, if it has a row for each of the head's."""
    sides = array.shape[1:]
    is_map = head.kind == "centernet" and sides[1:] == head.shapes[0][2:]
    last = sides[1:] == (head.places,) and (head.transposed or sides[0] != head.places)
    if is_map or last:
        return Extra(name, sides[:1], sides[0], True)
    return Extra(name, sides[1:], math.prod(sides[1:])) if sides[:1] == (head.places,) else None


def _with_role(role: str, extra: Extra, head: Head, array: np.ndarray) -> Extra:
    shape, is_map = extra.shape, array.ndim == 4 and extra.transposed
    if role in (EMBEDDINGS, COEFFICIENTS):
        fits = len(shape) == 1
    elif role in (HEAT, SHIFT):
        fits, extra = is_map, extra._replace(logits=not heads.are_scores(array))
    elif role != KEYPOINTS:
        fits = True
    elif head.kind == "centernet":
        fits, extra = is_map and not shape[0] % 2, extra._replace(shape=(shape[0] // 2, 2))
    elif fits := len(shape) == 2 and shape[1] in (2, 3):
        points = extra.of(array)
        extra = extra._replace(logits=not heads.are_scores(points[..., 2:]))
        if not extra.start:  # an output of its own may have another unit than the boxes
            fits = (np.median(abs(points[..., :2])) < 1.5) == head.kind.startswith("detr")
    if not fits:
        cause = f"{extra.output} has {spell(shape or [1])} numbers for each row"
        raise _misfit(role, cause, "" if extra.start else extra.output, head)
    return extra


def _as_it_is(name: str, head: Head, arrays: Arrays, size: Size) -> Extra:
    """An output whose meaning nobody gives."""
    array = arrays[name]
    extra, is_map = _rows(name, array, head), array.ndim == 4 and _covers(array, size)
    if extra is None:
        raise InputError(
            f"The {head.kind} head does not read the network's {name}, which has no row for each "
            f"box{', and may be a semantic map' * is_map}.",
            f"To leave it out, give {heads.options(head)}. To get the raw outputs, leave out "
            "--detector.",
        )
    if extra.width == 1 and re.fullmatch(_ANGLES, heads.key_of(name)):
        raise unsupported("rotated boxes")
    if is_map and not extra.transposed and min(extra.shape) > 3:
        raise InputError(
            f"The network's {name} has a map for each query, which may be its mask.",
            f"If so, give --extras masks={name}. To keep it as it is, give --extras maps={name}.",
        )
    if name in _USUAL:
        raise _misfit(name, f"Another output was named for it, and {name} is left", name, head)
    return extra


def _check(head: Head, arrays: Arrays) -> None:
    """What the extras ask of one another."""
    extras = head.extras
    for role in {*OUTPUTS, PROTOTYPES} & extras.keys():
        raise InputError(
            f"A whole detector has its own {role}, so {extras[role].output} cannot follow its "
            "boxes under that name.",
            f"Rename it with --extras other={extras[role].output}, or leave it out with "
            f"{heads.options(head)}.",
        )
    count = arrays[extras[MASKS].output].shape[1] if MASKS in extras else None
    points = extras[KEYPOINTS].shape[:1] if KEYPOINTS in extras else None
    faults = {
        COEFFICIENTS: lambda extra: extra.shape != (count,),
        MASKS: lambda _: COEFFICIENTS not in extras and count != head.places,
        HEAT: lambda extra: extra.shape != points,
        SHIFT: lambda extra: extra.shape != (2,) or HEAT not in extras,
    }
    for role, is_wrong in faults.items():
        if role in extras and is_wrong(extras[role]):
            name = extras[role].output
            raise _misfit(role, f"The output {name} does not fit the others", name, head)
    if (count or 0) > MAX_PROTOTYPES:
        raise InputError(
            f"The network has {count} masks or prototypes, and a whole detector takes "
            f"{MAX_PROTOTYPES}.",
            f"Leave them out with {heads.options(head)}, or leave out --detector.",
        )


def _covers(maps: np.ndarray, size: Size) -> bool:
    """Whether they have the proportions of the network's input, to within a cell."""
    if maps.ndim != 4:
        return False
    height, width = maps.shape[2:]
    return bool(abs(height * size[1] - width * size[0]) < max(size))


def _misfit(role: str, cause: str, name: str, head: Head) -> InputError:
    keep = f", keep it as it is with --extras other={name}," * bool(name)
    return InputError(
        f"{cause}, so it cannot be the {role} of a {head.kind} head with {head.places} rows. "
        f"That needs {_EXPECTED.get(role, 'a row for each')}.",
        f"Name the right output with --extras {role}=NAME{keep} or leave it out with "
        f"{heads.options(head)}.",
    )
