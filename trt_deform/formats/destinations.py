"""What kind of file is at a path, so that no output replaces one of another kind."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from trt_deform.errors import InputError
from trt_deform.files import PathLike, followed

from . import drawn

_HEAD_BYTES = 4 << 20


@dataclass(frozen=True)
class Kind:
    """`names` matches what such files are called, which decides when the contents say nothing."""

    title: str
    names: str = "$^"

    def is_named(self, path: Path) -> bool:
        return bool(re.search(f"(?:{self.names})$", path.name.lower()))


ONNX = Kind("an ONNX file", r"\.onnx")
ENGINE = Kind("a TensorRT engine", r"\.(engine|plan|trt)")
TIMING_CACHE = Kind("a timing cache", r"(timing|cache)s?(\.bin)?")
EXAMPLES = Kind("an examples file", r"\.examples\.npz")
ARRAYS = Kind("a file of arrays", r"(?<!\.examples)\.np[yz]")
RECORD = Kind("an engine's side file", r"\.json")
REPORT = Kind("a bench report", r"\.json")
LIBRARY = Kind("the plugin library", r"\.so(\.\d+)*")
IMAGE = Kind("an image", r"\.(avif|bmp|gif|hei[cf]|jfif|jp2|jpe?g|png|p[bgnp]m|tiff?|webp)")
VIDEO = Kind(
    "a video",
    r"\.(3gp|asf|avi|flv|h?26[45]|hevc|m2ts|m4v|mjpe?g|mkv|mov|mp4|mpe?g|m?ts|mxf|ogv|webm|wmv|y4m)",
)
DETECTIONS = Kind("a file of detections", r"\.json")
_CHECKPOINT = Kind("a checkpoint or an archive", r"\.(pth?|ckpt|safetensors|pkl|zip|tar|gz)")
_SOURCE = Kind("a source file", r"\.(py|ipynb|sh|c|cc|cpp|cu|h|md|toml|ya?ml)")
_JSON = Kind("another JSON file")
_PROGRAM = Kind("another library or a program")
_UNKNOWN = Kind("a file of another kind")
_BY_NAME = (ONNX, ENGINE, TIMING_CACHE, EXAMPLES, ARRAYS, LIBRARY, _CHECKPOINT, IMAGE, _SOURCE)

# How each kind begins; the first match wins.
_SIGNATURES = (
    (rb".{4}\0{4}\{", _CHECKPOINT),  # safetensors
    (rb"\x93NUMPY|PK\x03\x04.{26}[^\0]{0,999}?\.npy", ARRAYS),
    (rb"PK\x03\x04|\x80[\x02-\x05]|\x1f\x8b", _CHECKPOINT),
    (rb"\x89PNG|\xff\xd8\xff|GIF8|II\*\0|MM\0\*|RIFF....WEBP|BM.{4}\0{4}|P[56]\s", IMAGE),
    (rb'\{"info": \{"description": "trt-deform detections"', DETECTIONS),
    (rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", ONNX),  # ir_version, then the next field
)
# TensorRT 8 follows the header of an engine with its version, and that of a cache with a table.
_PLAN, _TIMINGS = rb"ptrt.{20}(\x02\x80\x01\0.){3}", rb"ptrt.{20}\x18\x80\x01\0"
_RECORD_KEYS = {"onnx", "arch", "fp16", "tf32", "block_size", "shapes", "size", "crc32"}


def check(path: PathLike, kind: Kind) -> None:
    """Refuse a path that cannot be written, or that holds a file of another kind."""
    real = followed(path)
    if os.path.isdir(real):
        raise InputError(f"Cannot write {path}: it is a folder.", "Name a file.")
    if os.path.lexists(real) and not os.path.isfile(real):
        raise InputError(f"Cannot write {path}: it is not a regular file.", "Name a file.")
    folder = next(parent for parent in real.absolute().parents if os.path.lexists(parent))
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}.", "Name a file in a writable folder.")
    found = _kind_of(real, kind) if os.path.exists(real) else kind
    if found != kind:
        raise InputError(
            f"Writing {kind.title} to {path} would overwrite {found.title}.",
            "Name another output, or move that file away first.",
        )
    if kind in (IMAGE, VIDEO) and _has_content(real) and not drawn.is_marked(real):
        raise InputError(
            f"Drawing in {path} would overwrite {kind.title} that trt-deform did not draw.",
            "Name another output, or move that file away first.",
        )
    if (reserved := _reserved(real)) and reserved != kind:
        raise InputError(f"{path} is the name of {reserved.title}.", "Name another output.")


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _reserved(path: Path) -> Kind | None:
    """A file of this name would be read as a side file."""
    if EXAMPLES.is_named(path):
        return EXAMPLES
    return RECORD if path.suffix == ".json" and ENGINE.is_named(path.with_suffix("")) else None


def _kind_of(path: Path, expected: Kind) -> Kind:
    """A file that is empty or damaged is taken for what its name says."""
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise InputError(
            f"Cannot tell what {path} holds: {error.strerror}.",
            "Name another output, or move that file away first.",
        ) from error
    found = next((kind for start, kind in _SIGNATURES if re.match(start, head, re.S)), None)
    if found == ARRAYS and EXAMPLES.is_named(path):
        return EXAMPLES
    found = found or _tensorrt_kind(path, head, expected) or _json_kind(head)
    if not found and head.startswith(b"\x7fELF"):
        # A copy that is cut short may lack the names of its functions.
        ours = b"td_build_info" in head or "trt_deform" in path.name
        found = LIBRARY if ours else _PROGRAM if len(head) > 4096 else None
    if found:
        return found
    if expected == DETECTIONS and head:  # such as annotations with a slip, or JSON lines
        return _JSON if expected.is_named(path) else _UNKNOWN
    if expected.is_named(path):
        return expected
    if named := next((kind for kind in _BY_NAME if kind.is_named(path)), None):
        return named
    return ENGINE if _has_record(path) else _UNKNOWN if head else expected


def _tensorrt_kind(path: Path, head: bytes, expected: Kind) -> Kind | None:
    """Engines and timing caches begin alike."""
    if head[1:4] != b"trt":
        return None
    if ENGINE.is_named(path) or _has_record(path):
        return ENGINE
    if TIMING_CACHE.is_named(path) or re.match(_TIMINGS, head, re.S):
        return TIMING_CACHE
    return expected if expected == TIMING_CACHE and not re.match(_PLAN, head, re.S) else ENGINE


def _has_record(path: Path) -> bool:
    """Whether `build` has written an engine of this name."""
    record = Path(f"{path}.json")
    if not record.is_file():
        return False
    with open(record, "rb") as file:
        return _json_kind(file.read(_HEAD_BYTES)) == RECORD


def _json_kind(head: bytes) -> Kind | None:
    try:
        value = json.loads(head)
    except (ValueError, RecursionError):
        too_long = len(head) == _HEAD_BYTES and re.match(
            rb"(\xef\xbb\xbf)?\s*[\[{]\s*[\"{\[]", head
        )
        return _JSON if too_long else None
    keys = set(value) if isinstance(value, dict) else set()
    if "latency_us" in keys:
        return REPORT
    if len(keys & _RECORD_KEYS) > len(_RECORD_KEYS) // 2:
        return RECORD
    return _JSON if keys - {"version"} or (isinstance(value, list) and value) else None
