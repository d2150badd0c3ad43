"""An engine file, which is a plain TensorRT plan, and the JSON file beside it."""

from __future__ import annotations

import dataclasses
import json
import re
import zlib
from pathlib import Path
from typing import Any, Mapping

from trt_deform import files
from trt_deform.errors import EngineError, raise_if_exhausted
from trt_deform.files import PathLike, quoted

from . import destinations

VERSION = 2
MAX_BYTES = 16 << 30
_MAX_RECORD_BYTES = 4 << 20
REBUILD = "Build the engine on this machine with `trt-deform build`."
NEEDS_PLUGIN = "needs a plugin that is not loaded"

# What TensorRT's errors mean when it refuses a plan that has no JSON file; the first match wins.
_DIAGNOSES = (
    ("out of memory|outofmemory|bad.alloc", "does not fit in the free memory"),
    ("magic ?tag", "is not a TensorRT engine"),
    ("version tag|version of tensorrt", "was built by another version of TensorRT"),
    ("incompatible device|compute capabilit|expecting compute", "was built for another GPU"),
    ("size specified in header|archive size|plan.*[ .]size|too small", "is truncated"),
)


@dataclasses.dataclass(frozen=True)
class Record:
    """How an engine was built. `arch` is 0 for an engine that is not tied to one GPU."""

    onnx: str  # relative to the engine's folder
    tensorrt: str
    gpu: str
    arch: int
    fp16: bool
    tf32: bool
    block_size: str
    shapes: dict
    size: int
    crc32: int
    onnx_sha256: str = ""  # not known in version 1
    plugins: list = dataclasses.field(default_factory=list)  # only ever named, never loaded
    detector: dict = dataclasses.field(default_factory=dict)  # a whole detector's description
    size_rules: dict = dataclasses.field(default_factory=dict)  # as the ONNX file has them
    preprocessing: dict = dataclasses.field(default_factory=dict)  # likewise
    frames: list = dataclasses.field(default_factory=list)  # a whole detector's range, if known


def record_path(engine_path: PathLike) -> Path:
    return files.side_path(engine_path, ".json")


def check_destination(path: Path) -> None:
    destinations.check(path, destinations.ENGINE)
    destinations.check(record_path(path), destinations.RECORD)


def write(
    path: Path, plan: memoryview, others: Mapping[Path, bytes] | None = None, **entries: Any
) -> None:
    """Write the engine, its record and any `others`, such as a timing cache: all or none."""
    check_destination(path)
    record = Record(size=plan.nbytes, crc32=zlib.crc32(plan), **entries)
    text = json.dumps({"version": VERSION, **dataclasses.asdict(record)}, indent=1)
    sides = {record_path(path): f"{text}\n".encode(), **(others or {})}
    with files.replacing_together([path, *sides]) as (plan_scratch, *scratches):
        plan_scratch.write_bytes(plan)
        for scratch, data in zip(scratches, sides.values()):
            scratch.write_bytes(data)


def staleness(record: Record | None, onnx_path: PathLike) -> str:
    """A sentence if the engine was built from another model; empty if not, or if not known."""
    if record and record.onnx_sha256 and files.digest(onnx_path) not in ("", record.onnx_sha256):
        return f"The engine is stale: it was built from another model than {onnx_path} holds now."
    return ""


def read_record(engine_path: PathLike) -> Record | None:
    path = record_path(engine_path)
    if not path.exists():
        return None
    remedy = "Copy it again, or delete it: the engine runs without it."
    try:
        with open(path, "rb") as file:
            entries = json.loads(file.read(_MAX_RECORD_BYTES))
        if entries["version"] not in range(1, VERSION + 1):
            raise EngineError(
                f"{path} has version {entries['version']!r}; "
                f"this trt-deform reads versions 1 to {VERSION}.",
                remedy,
            )
        entries = {"onnx_sha256": "", "plugins": [], "detector": {}, "size_rules": {}, **entries}
        entries = {"preprocessing": {}, "frames": [], **entries}
        for field in dataclasses.fields(Record):
            if type(entries.get(field.name)).__name__ != field.type:
                raise ValueError(f"{field.name} is missing or not of type {field.type}")
        sizes = [[type(n) is int and n > 0 for n in shape] for shape in entries["frames"]]
        if sizes not in ([], [[True] * 4] * 3):
            raise ValueError("frames is not three shapes")
        return Record(**{field.name: entries[field.name] for field in dataclasses.fields(Record)})
    except OSError as error:
        raise_if_exhausted(error, f"Cannot read {path}")
        raise EngineError(f"Cannot read {path}: {error.strerror}.", remedy) from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise EngineError(f"The engine's side file {path} is damaged: {error}.", remedy) from error


def read(path: Path) -> tuple[bytes, Record | None]:
    """The plan and its record. Damage is caught here, because it can crash TensorRT."""
    try:
        with files.locked([path]):
            size = path.stat().st_size
            if size > MAX_BYTES:
                raise EngineError(
                    f"{path} has {size:,} bytes; the limit for an engine is {MAX_BYTES:,}.", REBUILD
                )
            plan, record = path.read_bytes(), read_record(path)
    except (OSError, MemoryError) as error:
        raise_if_exhausted(error, f"Cannot read the engine {path}")
        why = getattr(error, "strerror", error)
        raise EngineError(f"Cannot read the engine {path}: {why}.", REBUILD) from error
    if not plan:
        raise EngineError(f"The engine file {path} is empty.", REBUILD)
    if plan[0] == 0x08:  # protobuf's tag for ir_version
        raise EngineError(f"{path} is an ONNX file, not a TensorRT engine.", REBUILD)
    side = record_path(path)
    remedy = f"Copy both files, or build again. If it was replaced on purpose: `rm {quoted(side)}`."
    if record and len(plan) < record.size:
        raise EngineError(
            f"The engine {path} is truncated, or {side} is stale: "
            f"the engine has {len(plan):,} of {record.size:,} bytes.",
            remedy,
        )
    if record and zlib.crc32(plan) != record.crc32:
        raise EngineError(
            f"The engine {path} is damaged, or {side} is stale: their checksums differ.", remedy
        )
    if plan[1:4] != b"trt":
        raise EngineError(f"{path} is not a TensorRT engine.", REBUILD)
    return plan, record


def check_origin(path: Path, record: Record, tensorrt: str, gpu: str, arch: int) -> None:
    if record.tensorrt != tensorrt:
        raise EngineError(
            f"The engine {path} was built by another version of TensorRT: {record.tensorrt}, "
            f"and this is {tensorrt}.",
            REBUILD,
        )
    if record.arch not in (0, arch):
        raise EngineError(
            f"The engine {path} was built for another GPU: {record.gpu} (sm_{record.arch}), "
            f"and this is {gpu} (sm_{arch}).",
            REBUILD,
        )


def diagnose(messages: list[str]) -> str:
    """Why TensorRT refused a plan, to follow its file name."""
    text = "\n".join(messages).lower()
    if re.search("find plugin|plugin ?creator|ipluginregistry", text):
        return NEEDS_PLUGIN
    return next((why for pattern, why in _DIAGNOSES if re.search(pattern, text)), "will not load")
