"""A detector's settings: the user's, and then those of the model's source. None is guessed."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence, Union

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats import class_names, detector, images
from trt_deform.formats.detector import Description
from trt_deform.formats.shapes import spell
from trt_deform.operators.masks import MaskSteps

from .source import Extras, Fields, Size, Source

#: True, a head's name, or settings by name; docs/detection.md lists them.
Request = Union[bool, str, Mapping[str, object], None]

#: The settings that decide the network's input, but for its size.
_IMAGE = ("resize", "fit", "rounding", "antialias", "fill", "network_order", "scale", "mean", "std")
_NORMALISATIONS = """
  --imagenet                           ImageNet's mean and std
  --mean 0 --std 1                     values from 0 to 1, as for YOLO, RT-DETR and D-FINE
  --mean 0.5 --std 0.5                 values from -1 to 1
  --mean 0 --std 1 --scale 1           values from 0 to 255"""
_RESIZINGS = """
  --resize stretch                     as Pillow and torchvision resize
  --resize stretch --no-antialias      as OpenCV resizes
  --resize letterbox --fill 114 --no-antialias       as YOLO does
  --resize letterbox-corner            in proportion, with bars below and to the right"""
_IN_PYTHON = """
Add --bgr if it takes BGR. In Python: detector={"mean": 0, "std": 1, "resize": "stretch"}."""


@dataclass
class Settings:
    """What the user and the source say about a detector, before its network has run."""

    source: Source = field(default_factory=Source)
    #: The fields that the user gave.
    given: Fields = field(default_factory=dict)
    #: The lists that the names of the classes may stand for; they differ in length.
    names: Sequence[Sequence[str]] = ()
    #: The network's outputs that the head reads, if the user named them.
    outputs: Sequence[str] = ()
    #: Real frames to check on, in the detector's `frame_order`.
    frames: Sequence[np.ndarray] = ()
    #: Whether the network has an input for a pixel mask.
    takes_mask: bool = False
    warnings: list[str] = field(default_factory=list)
    #: What the user says comes with a box.
    extras: Extras = field(default_factory=dict)

    @property
    def fields(self) -> Fields:
        fields = {**self.source.fields, **self.given}
        if isinstance(self.given.get("masks"), dict):
            fields["masks"] = {**self.source.fields.get("masks", {}), **fields["masks"]}
        return fields

    @property
    def heads(self) -> Sequence[str]:
        """Those that the user or the source names; empty if the outputs must tell."""
        return [self.given["head"]] if "head" in self.given else self.source.heads

    @property
    def is_stated(self) -> bool:
        """Whether the user's settings alone say how images are preprocessed."""
        return {"mean", "std", "resize"} <= self.given.keys()

    def size(self) -> Size | None:
        """The network's size where no example fixes it, or None if nobody says."""
        if "size" in self.given or "size" not in self.source.fields:
            return self.given.get("size")
        size, sides = self.source.fields["size"], np.array([f.shape[:2] for f in self.frames])
        if self.source.turns and self.frames:
            size = size[::-1] if (sides[:, 0] > sides[:, 1]).all() else size
            if (factor := min(size / sides.max(0))) > self.source.most_enlargement:
                own, size = size, tuple(sides.max(0).tolist())
                self.warnings.append(
                    f"{self.source.name} would enlarge these images {factor:.1f} times, so the "
                    f"network has their own size, {spell(size)}. If it was trained on enlarged "
                    f"ones, give --shapes 1x3x{spell(own)}."
                )
            elif step := self.source.pads_to:
                scales = (self._fit(size) / sides).min(1, keepdims=True)
                size = (-((sides * scales + 0.5).astype(int).max(0) // -step) * step).tolist()
        return tuple(size)

    def _fit(self, size: Sequence[int]) -> np.ndarray:
        """What the source scales a frame into, turned as `size` is."""
        fit = np.sort(self.source.fields.get("fit") or self.source.fields["size"])
        return fit[::-1] if size[0] > size[1] else fit

    def is_own_size(self, size: Sequence[int]) -> bool:
        """Whether the source would choose it."""
        return tuple(size) == tuple(self.source.fields.get("size", ()))

    def overridden(self, config: Description) -> list[str]:
        """The settings with which the user prepares images otherwise than the source does."""
        theirs = self._described(self.source.fields, config.size)
        unsaid = {"mean", "resize"} - self.source.fields.keys()
        changed = [
            name
            for name in _IMAGE
            if name in unsaid or not _same(getattr(config, name), getattr(theirs, name))
        ]
        waived = self.source.reads_mask and config.has_bars and not config.pixel_mask
        return changed + ["leaving out the pixel mask"] * waived

    def config(self, size: Sequence[int]) -> Description:
        """The description up to the network's input. `heads.described` adds the decoding."""
        known = self.fields
        if missing := [name for name in ("mean", "std", "resize") if name not in known]:
            raise _unstated(missing, self.source.objection)
        frames = {name: known.pop(name, None) for name in ("min_frame", "opt_frame", "max_frame")}
        config = self._masked(self._described(known, size))
        sizes = np.array([size, *(frame.shape[:2] for frame in self.frames)])
        most = frames["max_frame"] or np.max([config.max_frame, *sizes], 0).tolist()
        least = frames["min_frame"] or np.min([config.min_frame, most, *sizes], 0).tolist()
        usual = frames["opt_frame"] or np.clip(config.opt_frame, least, most).tolist()
        for frame in self.frames:
            if not np.array_equal(np.clip(size := frame.shape[:2], least, most), size):
                raise InputError(
                    f"A frame of {spell(size)} is outside {spell(least)} to {spell(most)}.",
                    "Change min_frame or max_frame, or give other frames.",
                )
        return replace(config, min_frame=least, opt_frame=usual, max_frame=most)

    def _described(self, fields: Fields, size: Sequence[int]) -> Description:
        known = {**fields, "head": "detr", "classes": ("",), "size": tuple(size)}
        if "fit" not in self.given and not self.is_own_size(size):
            known["fit"] = None
            if (step := self.source.pads_to) and (size < self._fit(size) + step).all():
                known["fit"] = np.minimum(self._fit(size), size).tolist()
        known["packed"] = known.get("frame_type", Description.frame_type) == "uint8"
        return Description(**known)

    def _masked(self, config: Description) -> Description:
        if not (config.has_bars and self.given.get("pixel_mask", self.source.reads_mask)):
            return replace(config, pixel_mask=False)
        if self.takes_mask and config.resize != "letterbox":
            return replace(config, pixel_mask=True)
        if "resize" in self.given and "pixel_mask" not in self.given:
            return config
        raise InputError(
            "This network needs a pixel mask to tell a frame from the bars beside it, and "
            + (
                "those must be below and to the right." if self.takes_mask else "has no such input."
            ),
            "Export the model itself, or a wrapper whose forward passes pixel_mask on. To do "
            "without the mask, at some loss of accuracy, give --resize stretch.",
        )


def listed_settings(request: Request) -> Fields:
    """The user's settings by name."""
    if not isinstance(request, (bool, str, Mapping)):
        raise InputError(
            f"detector cannot be {type(request).__name__}.",
            "Pass True, the name of a head, or a dict of settings.",
        )
    if isinstance(request, str):
        return {"head": request}
    return dict(request) if isinstance(request, Mapping) else {}


def gather(given: Fields, source: Source) -> Settings:
    """Read and check what the user gave."""
    if "packed" in given:
        raise InputError("A detector has no setting 'packed'.", "It follows from frame_type.")
    given = {name: value for name, value in given.items() if name != "preprocessor"}
    outputs = [str(name) for name in _listed("outputs", given.pop("outputs", ()))]
    extras = _extras(given.pop("extras", {}))
    frames = _listed("frames", given.pop("frames", ()))
    classes = given.pop("classes", source.fields.get("classes"))
    if isinstance(classes, (str, os.PathLike)):
        names = list(class_names.readings(classes))
    else:
        names = [] if classes is None else [_plain("classes", classes)]
    given = {name: _plain(name, value) for name, value in given.items()}
    for name, value in [*source.fields.items(), *given.items(), *(("classes", n) for n in names)]:
        detector.check(name, value)
    pixels = [_frame(each, given) for each in frames]
    return Settings(source, given, names, outputs, pixels, extras=extras)


def _extras(value: Any) -> Extras:
    """From a dict, or from text such as "masks=output1,keypoints=17x3"."""
    found = value
    if isinstance(value, str):
        pairs = [[word.strip() for word in pair.partition("=")[::2]] for pair in value.split(",")]
        found = dict(pairs) if len(dict(pairs)) == len(pairs) else None
    if not isinstance(found, Mapping) or not all(
        role and isinstance(role, str) and isinstance(place, (str, list, tuple))
        for role, place in found.items()
    ):
        raise InputError(
            f"The detector's extras cannot be {value!r}.",
            "Give each once, with an output's name or the shape of a table's last columns, as in "
            "masks=output1,keypoints=17x3.",
        )
    return dict(found)


def _unstated(missing: Sequence[str], objection: str) -> InputError:
    choices = [_NORMALISATIONS] * ("mean" in missing or "std" in missing)
    choices += [_RESIZINGS] * ("resize" in missing)
    cause = f"Nothing says how this network's images are prepared: {', '.join(missing)}."
    return InputError(
        f"{objection} {cause}".strip(),
        "State what it was trained with. One of:" + "\nand one of:".join(choices) + _IN_PYTHON,
    )


def _same(one: Any, other: Any) -> bool:
    numbers = np.asarray([one]).dtype.kind in "fi" and np.asarray([other]).dtype.kind in "fi"
    return bool(np.allclose(one, other, 1e-4) if numbers else one == other)


def _listed(name: str, value: object) -> list[object]:
    if not isinstance(value, Iterable):
        raise InputError(f"The detector's {name} cannot be {value!r}.", "Give a list.")
    return list(value.split(",") if isinstance(value, str) else value)


def _plain(name: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, MaskSteps):
        return asdict(value)
    if name == "classes" and isinstance(value, Mapping):
        return class_names.by_number(value)
    if name in ("mean", "std"):
        value = list(value) if isinstance(value, (list, tuple)) else [value]
        return value * 3 if len(value) == 1 else value
    return value


def _frame(frame: object, given: Fields) -> np.ndarray:
    if isinstance(frame, os.PathLike):
        return photograph(Path(frame), given)
    array = np.asarray(frame)
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.dtype != np.uint8 or array.shape[2:] != (3,) or not array.size:
        raise InputError(
            f"A frame cannot be {array.dtype} of shape {array.shape}.",
            "Give frames as a list of uint8 arrays of height x width x 3.",
        )
    return array


def photograph(path: Path, given: Fields) -> np.ndarray:
    """It is stored for verify, so a large one is shrunk to the usual frame."""
    pixels = images.frame(path)
    most = np.minimum(given.get("max_frame", Description.max_frame), Description.opt_frame)
    if (factor := min(most / pixels.shape[:2])) < 1:
        size = np.maximum(np.multiply(pixels.shape[:2], factor).astype(int), 1)
        pixels = images.resized(pixels, tuple(size.tolist()))
    return np.ascontiguousarray(pixels[..., :: -1 if given.get("frame_order") == "bgr" else 1])
