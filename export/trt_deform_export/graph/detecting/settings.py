"""A detector's settings: the user's, over those that came with the model, over the head's own."""

from __future__ import annotations

import ast
import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Dict, Iterable, Mapping, Sequence, Union

import numpy as np
import onnx

from trt_deform.errors import InputError, SetupError, raise_if_exhausted
from trt_deform.formats import detector
from trt_deform.formats.detector import Description
from trt_deform.formats.images import IMAGENET
from trt_deform.formats.shapes import spell

#: True, a head's name, or settings by name; docs/detection.md lists them.
Request = Union[bool, str, Mapping[str, object], None]
#: Some of a description's fields, or a JSON file's.
Fields = Dict[str, Any]

_YOLO_STEPS: Fields = {"resize": "letterbox", "fill": 114, "antialias": False}
#: transformers' model types.
_UNNORMALISED = ("rt_detr", "rt_detr_v2", "d_fine", "deimv2")
_SOFTMAX = ("detr", "table-transformer", "yolos")
_PREPROCESSORS = ("preprocessor_config.json", "processor_config.json")
_PIL_BILINEAR = 2
_MAX_TEXT = 16 << 20


@dataclass
class Settings:
    fields: Fields = field(default_factory=dict)
    #: The network's outputs that the head reads, if the user named them.
    outputs: Sequence[str] = ()
    frames: Sequence[np.ndarray] = ()
    warnings: list[str] = field(default_factory=list)

    def steps(self, size: Sequence[int]) -> Description:
        """A description that is right as far as the network's input."""
        head = self.fields.get("head", "")
        known = {**(_YOLO_STEPS if head.startswith("yolo") else {}), **self.fields}
        known.update(head=head or "detr", classes=("",), size=tuple(size))
        frames = {name: known.pop(name, None) for name in ("min_frame", "opt_frame", "max_frame")}
        steps = Description(**known)
        sizes = np.array([size, *(frame.shape[:2] for frame in self.frames)])
        most = frames["max_frame"] or np.max([steps.max_frame, *sizes], 0).tolist()
        least = frames["min_frame"] or np.min([steps.min_frame, most, *sizes], 0).tolist()
        usual = frames["opt_frame"] or np.clip(steps.opt_frame, least, most).tolist()
        for frame in self.frames:
            if not np.array_equal(np.clip(size := frame.shape[:2], least, most), size):
                raise InputError(
                    f"A frame of {spell(size)} is outside {spell(least)} to {spell(most)}.",
                    "Change min_frame or max_frame, or give other frames.",
                )
        return replace(steps, min_frame=least, opt_frame=usual, max_frame=most)


def gather(request: Request, target: str | None, found: Fields, home: str = "") -> Settings:
    """`found` is what the model says of itself; `home` may have Hugging Face's files for it."""
    if not isinstance(request, (bool, str, Mapping)):
        raise InputError(
            f"detector cannot be {type(request).__name__}.",
            "Pass True, the name of a head, or a dict of settings.",
        )
    given: Fields = dict(request) if isinstance(request, Mapping) else {}
    if isinstance(request, str):
        given["head"] = request
    result, found = Settings(), dict(found)
    config = found.pop("config", {})
    source = given.pop("preprocessor", None)
    if source is None or isinstance(source, (str, os.PathLike)):
        steps, beside = _stored(os.fspath(source or home), required=source is not None)
        config = config or beside
    else:
        steps = source.to_dict() if hasattr(source, "to_dict") else source
    try:
        found = {**_hugging_face(steps, config, result.warnings), **found}
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise InputError(
            f"The Hugging Face preprocessor or config of {source or home} cannot be used: {error}.",
            "Give a folder from save_pretrained as the preprocessor.",
        ) from error
    result.outputs = [str(name) for name in _listed("outputs", given.pop("outputs", ()))]
    result.frames = [_frame(frame) for frame in _listed("frames", given.pop("frames", ()))]
    if isinstance(given.get("classes"), (str, os.PathLike)):
        given["classes"] = _class_names(os.fspath(given["classes"]))
    result.fields = {name: _plain(name, value) for name, value in {**found, **given}.items()}
    for name, value in result.fields.items():
        detector.check(name, value)
    if target == "jetpack4" and result.fields.setdefault("frame_type", "float32") != "float32":
        raise InputError("jetpack4's TensorRT has no uint8.", "Leave frame_type out.")
    return result


def _listed(name: str, value: object) -> list[object]:
    if not isinstance(value, Iterable):
        raise InputError(f"The detector's {name} cannot be {value!r}.", "Give a list.")
    return list(value.split(",") if isinstance(value, str) else value)


def _plain(name: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if name == "classes" and isinstance(value, Mapping):
        with suppress(ValueError, TypeError):
            return _by_number(value)
    if name in ("mean", "std"):
        value = list(value) if isinstance(value, (list, tuple)) else [value]
        return value * 3 if len(value) == 1 else value
    return value


def _frame(frame: object) -> np.ndarray:
    array = np.asarray(frame)
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.dtype != np.uint8 or array.shape[2:] != (3,) or not array.size:
        raise InputError(
            f"A frame cannot be {array.dtype} of shape {array.shape}.",
            "Give frames as a list of uint8 arrays of height x width x 3.",
        )
    return array


def _class_names(text: str) -> list[str]:
    if os.path.isfile(text):
        return [line.strip() for line in _text(Path(text)).splitlines() if line.strip()]
    if "," not in text and text.endswith((".txt", ".names")):
        raise InputError(f"There is no file {text}.", "Give a file with a class on each line.")
    return [name.strip() for name in text.split(",")]


def _by_number(names: Mapping[Any, object]) -> list[str]:
    numbered = {int(key): str(name) for key, name in names.items()}
    return [numbered.get(label, str(label)) for label in range(max(numbered, default=-1) + 1)]


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > _MAX_TEXT:
            raise ValueError(f"the limit is {_MAX_TEXT:,} bytes")
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}.", "Give a text file in UTF-8.") from error


def _json(path: Path | None) -> Fields:
    if path is None or not path.is_file():
        return {}
    try:
        return dict(json.loads(_text(path)))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is no JSON object: {error}.", "Copy it again.") from error


def _stored(name: str, required: bool) -> tuple[Fields, Fields]:
    """The preprocessor and the config in a folder, beside a file, or under a name on the hub."""
    if not name:
        return {}, {}
    place = Path(name)
    folder = place.parent if place.is_file() else place
    find = folder.joinpath if folder.is_dir() else lambda file: _from_hub(name, file)
    own = required and place.is_file() and place.name != "config.json"
    files = [place] if own else map(find, _PREPROCESSORS)
    steps: Fields = next(filter(None, map(_json, files)), {})
    if required and not steps:
        raise InputError(
            f"No {_PREPROCESSORS[0]} was found for {name}.",
            "Give its folder or its Hugging Face name, or give the mean and std instead.",
        )
    config: Fields = {}
    with suppress(*() if steps else (InputError,)):  # alone, it may be another program's
        config = _json(find("config.json"))
    return steps.get("image_processor", steps), config


def _from_hub(name: str, file: str) -> Path | None:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise SetupError(
            f"{name} is no folder, and a Hugging Face name needs huggingface_hub.",
            "pip install huggingface_hub",
        ) from error
    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # the hub's, the network's or the file system's
        raise_if_exhausted(error)
        return None


def _hugging_face(steps: Fields, config: Fields, warnings: list[str]) -> Fields:
    found: Fields = {}
    kind = config.get("model_type")
    if config.get("id2label"):
        found["classes"] = _by_number(config["id2label"])
    if kind in (*_SOFTMAX, *_UNNORMALISED):
        focal = kind not in _SOFTMAX and config.get("use_focal_loss", True)
        found["head"] = "detr" if focal else "detr-softmax"
    if not (steps or kind):
        return found
    found["clip"] = False  # as in post_process_object_detection
    plain = kind in _UNNORMALISED or steps.get("image_processor_type", "").startswith("RTDetr")
    if steps.get("do_normalize", not plain):
        found["mean"] = steps.get("image_mean") or IMAGENET[0]
        found["std"] = steps.get("image_std") or IMAGENET[1]
    found["scale"] = steps.get("rescale_factor", 1 / 255) if steps.get("do_rescale", True) else 1
    size = steps.get("size")
    if isinstance(size, int) or (isinstance(size, Mapping) and not size.get("height")):
        found["resize"] = "letterbox-corner"  # it keeps the proportions, and pads after the image
    if steps.get("resample", _PIL_BILINEAR) != _PIL_BILINEAR:
        warnings.append("The preprocessor does not resize bilinearly, as the detector will.")
    return found


def of_ultralytics(names: Mapping[int, str], is_detr: bool) -> Fields:
    steps = {"antialias": False} if is_detr else _YOLO_STEPS
    return {**steps, "classes": _by_number(names)}


def of_file(model: onnx.ModelProto) -> Fields:
    """What ultralytics' exporter notes in its files."""
    notes = {entry.key: entry.value for entry in model.metadata_props}
    if detector.KEY in notes:
        raise InputError("The file is a whole detector already.", "Start from the bare network.")
    with suppress(KeyError, ValueError, SyntaxError, AttributeError, TypeError):
        kind = notes.get("head", "") + notes.get("description", "")
        return of_ultralytics(ast.literal_eval(notes["names"]), "detr" in kind.lower())
    return {}
