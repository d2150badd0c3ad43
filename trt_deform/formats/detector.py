"""What a whole detector does before and after its network, as its files record it."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import numpy as np

from trt_deform.errors import InputError
from trt_deform.operators.decode import HEADS
from trt_deform.operators.frame import RESIZES, Placement, Preprocess
from trt_deform.operators.limits import MAX_FRAME_SIDE, MAX_SCALE
from trt_deform.operators.masks import MaskSteps

from . import onnx_file

#: Where an ONNX file's metadata has the description, as JSON.
KEY = "trt_deform.detector"
#: Version 1 lacks `packed`. A detector that gives boxes alone is written as version 2.
VERSION = 3
INPUT, LAYOUT = "frame", "frame_layout"
OUTPUTS = ("boxes", "scores", "labels", "count")
#: [N, K, C] and [N, C, h, w], whose product is the masks' logits.
MASK_OUTPUTS = COEFFICIENTS, PROTOTYPES = "mask_coefficients", "mask_prototypes"
#: [N, K, P, 3], with x, y and a confidence; and [N, K, E].
KEYPOINTS, EMBEDDINGS = "keypoints", "embeddings"
ORDERS = ("rgb", "bgr")
ROUNDINGS = ("nearest", "down")
#: The most rows that TensorRT's TopK gives, which a lowered file needs.
MAX_ROWS = 3840


@dataclass(frozen=True)
class Description:
    """A whole detector. Sizes are (height, width); colours are in the network's order."""

    head: str
    #: The size of the network's own input.
    size: tuple[int, int]
    #: The name of each label.
    classes: tuple[str, ...]
    frame_order: str = "rgb"
    #: Either way its values are from 0 to 255.
    frame_type: str = "uint8"
    #: The frames that an engine is built for by default.
    min_frame: tuple[int, int] = (16, 16)
    opt_frame: tuple[int, int] = (1080, 1920)
    max_frame: tuple[int, int] = (2160, 3840)
    resize: str = "stretch"
    antialias: bool = True
    #: The pixel value of a letterbox's bars; None is zero after normalisation.
    fill: float | None = None
    network_order: str = "rgb"
    #: The network sees (pixel * scale - mean) / std.
    scale: float = 1 / 255
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    #: Rows that do not score more are left out. It is low, so that mAP can be measured.
    threshold: float = 0.001
    #: A box is dropped if a better one of its class overlaps it by more; None is no NMS.
    iou: float | None = None
    max_detections: int = 100
    #: Whether boxes are cut off at the frame's borders.
    clip: bool = True
    #: The part of the network's input that a frame is scaled into; None is all of it.
    fit: tuple[int, int] | None = None
    #: How a letterbox rounds the frame's new height, and its new width.
    rounding: tuple[str, str] = ("nearest", "nearest")
    #: Whether the network is told where the bars are, and gives boxes in units of the frame.
    pixel_mask: bool = False
    #: Whether bytes come as INT32 words beside their layouts, since TensorRT 8 gives a plugin no
    #: UINT8. Otherwise the one input is [N, height, width, 3].
    packed: bool = False
    #: How masks are made, if it has the MASK_OUTPUTS. It may be given as a dict.
    masks: MaskSteps | None = None
    #: Its other outputs [N, K, ...] with a row for each detection, such as KEYPOINTS.
    extras: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            check(field.name, value)
            if isinstance(value, list):
                object.__setattr__(self, field.name, tuple(value))
        if isinstance(self.masks, dict):
            grid = tuple(self.masks.get("grid") or ()) or None
            object.__setattr__(self, "masks", MaskSteps(**{**self.masks, "grid": grid}))
        if not all(a <= b <= c for a, b, c in zip(self.min_frame, self.opt_frame, self.max_frame)):
            raise InputError(
                f"The detector's frames {self.min_frame}, {self.opt_frame} and {self.max_frame} "
                "are not in order.",
                "Make min_frame <= opt_frame <= max_frame on both axes.",
            )
        if any(part > whole for part, whole in zip(self.fit or (), self.size)):
            raise InputError(
                f"The detector's fit {self.fit} exceeds its network's size {self.size}.",
                "Leave fit out.",
            )

    @property
    def has_bars(self) -> bool:
        """Whether a frame may leave a part of the network's input empty."""
        return self.resize != "stretch" or self.fit not in (None, self.size)

    @property
    def preprocess(self) -> Preprocess:
        """The frame node that does these steps."""
        mean, std = np.array(self.mean), np.array(self.std)
        bars = mean if self.fill is None else self.fill * self.scale
        return Preprocess(
            size=self.size,
            fit=self.fit or (0, 0),
            resize=RESIZES.index(self.resize),
            round_down=tuple(int(way == "down") for way in self.rounding),
            antialias=int(self.antialias),
            floats=(self.frame_type == "float32") * (1 + ORDERS.index(self.frame_order)),
            bgr=ORDERS.index(self.network_order),
            scale=tuple((self.scale / std).tolist()),
            bias=tuple((-mean / std).tolist()),
            fill=tuple(((bars - mean) / std).tolist()),
        )

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of all of its outputs."""
        return (*OUTPUTS, *(MASK_OUTPUTS if self.masks else ()), *self.extras)

    def masks_of(
        self,
        coefficients: np.ndarray,
        prototypes: np.ndarray,
        boxes: np.ndarray,
        frame_size: tuple[int, ...],
    ) -> np.ndarray:
        """bool [n, H, W], computed in float64 from one frame's [n, C], [C, h, w] and [n, 4]."""
        masks = list(self.each_mask(coefficients, prototypes, boxes, frame_size))
        return np.array(masks, bool).reshape(-1, *frame_size)

    def each_mask(
        self,
        coefficients: np.ndarray,
        prototypes: np.ndarray,
        boxes: np.ndarray,
        frame_size: tuple[int, ...],
        pixels: tuple[int, ...] | None = None,
    ) -> Iterator[np.ndarray]:
        """As `masks_of`. The masks and the boxes may have other `pixels` than the frame."""
        assert self.masks
        with np.errstate(invalid="ignore"):
            logits = np.tensordot(np.asarray(coefficients, float), np.asarray(prototypes, float), 1)
        place = self.preprocess.placement(*frame_size)[:4]
        return self.masks.masks(logits, boxes, self.size, Placement(*place, *pixels or frame_size))

    def frame_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The input's least, usual and largest shape."""
        return tuple((1, *size, 3) for size in (self.min_frame, self.opt_frame, self.max_frame))

    def to_dict(self) -> dict[str, object]:
        stored = {"version": VERSION, **asdict(self)}
        if self.outputs == OUTPUTS:
            del stored["masks"], stored["extras"]
            stored["version"] = 2
        return stored

    def to_json(self) -> str:
        return json.dumps(self.to_dict())


def _number(least: float = -math.inf, most: float = math.inf) -> Callable[[object], bool]:
    return lambda x: (
        isinstance(x, (int, float))
        and not isinstance(x, bool)
        and abs(x) < 1e30
        and least <= x <= most
    )


def _whole(most: int) -> Callable[[object], bool]:
    return lambda x: isinstance(x, int) and _number(1, most)(x)


def _several(count: int, fits: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda x: isinstance(x, (list, tuple)) and len(x) == count and all(map(fits, x))


def _names(x: object) -> bool:
    return isinstance(x, (list, tuple)) and bool(x) and all(isinstance(name, str) for name in x)


def _extras(x: Any) -> bool:
    if x in ((), []):
        return True
    return _names(x) and len({*x} - {*OUTPUTS, *MASK_OUTPUTS}) == len(x)


def _mask_steps(x: object) -> bool:
    steps = asdict(x) if isinstance(x, MaskSteps) else x
    rules = {
        "bias": _number(-MAX_SCALE, MAX_SCALE),
        "grid": _RULES["fit"][0],
        **dict.fromkeys(("nearest", "crop", "drop_empty", "bounds"), _RULES["clip"][0]),
    }
    return isinstance(steps, dict) and all(k in rules and rules[k](steps[k]) for k in steps)


_SIZE = (_several(2, _whole(MAX_FRAME_SIDE)), f"a height and a width from 1 to {MAX_FRAME_SIDE}")
_CHOICES = {
    "head": HEADS,
    "resize": RESIZES,
    "frame_order": ORDERS,
    "network_order": ORDERS,
    "frame_type": ("uint8", "float32"),
}
_RULES: dict[str, tuple[Callable[[object], bool], str]] = {
    **{name: (kinds.__contains__, " or ".join(kinds)) for name, kinds in _CHOICES.items()},
    **dict.fromkeys(("size", "min_frame", "opt_frame", "max_frame"), _SIZE),
    "classes": (_names, "a list of names"),
    "fit": (lambda x: x is None or _SIZE[0](x), _SIZE[1]),
    "rounding": (_several(2, ROUNDINGS.__contains__), f"two of {' or '.join(ROUNDINGS)}"),
    **dict.fromkeys(
        ("antialias", "clip", "pixel_mask", "packed"),
        (lambda x: isinstance(x, bool), "true or false"),
    ),
    "fill": (lambda x: x is None or _number(0, 255)(x), "a pixel value from 0 to 255"),
    "scale": (_number(1e-30), "a positive number"),
    "mean": (_several(3, _number()), "three numbers"),
    "std": (_several(3, _number(1e-30)), "three positive numbers"),
    "threshold": (_number(0, 1), "a number from 0 to 1"),
    "iou": (lambda x: x is None or _number(0, 1)(x), "a number from 0 to 1"),
    "max_detections": (_whole(MAX_ROWS), f"a whole number from 1 to {MAX_ROWS}"),
    "masks": (
        lambda x: x is None or _mask_steps(x),
        "a dict with any of bias (a number), grid (a height and a width), and nearest, crop, "
        "drop_empty and bounds (true or false)",
    ),
    "extras": (_extras, "a list of different names, none of them a standard output's"),
}


def check(name: str, value: object) -> None:
    """Raise InputError unless a description can have this value in this field."""
    if name not in _RULES:
        settings = ", ".join(each for each in _RULES if each not in ("packed", "extras"))
        raise InputError(f"A detector has no setting {name!r}.", f"It has {settings}.")
    fits, expected = _RULES[name]
    if not fits(value):
        raise InputError(f"The detector's {name} cannot be {value!r}.", f"It must be {expected}.")


def parse(stored: str | Mapping[str, object], source: object) -> Description:
    """From `to_json`'s or `to_dict`'s result. Errors name `source`."""
    try:
        found: dict[str, Any] = json.loads(stored) if isinstance(stored, str) else dict(stored)
        version = found.pop("version")
        if version in (1, 2, VERSION):
            # A later release may add what a reader can do without, and keep the version.
            return Description(**{name: found[name] for name in found if name in _RULES})
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, InputError) as error:
        detail = error.cause if isinstance(error, InputError) else "It cannot be read."
        raise InputError(
            f"The detector's description in {source} is damaged. {detail}",
            "Copy the file again, or make it again.",
        ) from error
    raise InputError(
        f"{source} describes its detector in version {version!r}; this release reads up to "
        f"{VERSION}.",
        "Upgrade trt-deform, or make the file again with this release.",
    )


def read(path: Path) -> Description | None:
    """That of an ONNX file, or None if it is no whole detector."""
    stored = onnx_file.metadata(path).get(KEY)
    return None if stored is None else parse(stored, path)


def for_record(path: Path) -> dict[str, object]:
    """For an engine's side file. It keeps the ONNX file's version, which tells `count`'s shape."""
    stored = onnx_file.metadata(path).get(KEY)
    if stored is None:
        return {}
    return {**parse(stored, path).to_dict(), "version": json.loads(stored)["version"]}
