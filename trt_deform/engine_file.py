"""An engine file, which is a plain TensorRT plan, and the JSON file beside it."""

from __future__ import annotations

import dataclasses
import fcntl
import json
import os
import re
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator

from .errors import EngineError
from .files import PathLike, replacing, write_bytes

VERSION = 1
MAX_BYTES = 16 << 30
_MAX_RECORD_BYTES = 1 << 20
REBUILD = "Build the engine on this machine with `trt-deform build`."

# What TensorRT's errors mean when it refuses a plan that has no JSON file; the first match wins.
_DIAGNOSES = (
    ("magic ?tag", "is not a TensorRT engine"),
    ("version tag|version of tensorrt", "was built by another version of TensorRT"),
    ("incompatible device|compute capabilit|expecting compute", "was built for another GPU"),
    ("size specified in header|archive size|plan.* size|too small", "is truncated"),
    ("out of memory|outofmemory", "does not fit in the free GPU memory"),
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


def record_path(engine_path: PathLike) -> Path:
    return Path(f"{os.fspath(engine_path)}.json")


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    """Keep an engine and its record a pair while several processes use the folder."""
    descriptor = None
    with suppress(OSError):  # not every file system has locks
        descriptor = os.open(folder, os.O_RDONLY)
        fcntl.flock(descriptor, mode)
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def write(path: Path, plan: memoryview, **facts: Any) -> None:
    record = Record(size=plan.nbytes, crc32=zlib.crc32(plan), **facts)
    text = json.dumps({"version": VERSION, **dataclasses.asdict(record)}, indent=1)
    with _locked(path.parent, fcntl.LOCK_EX), replacing(record_path(path)) as scratch:
        scratch.write_text(text + "\n")
        write_bytes(path, plan)


def read_record(engine_path: PathLike) -> Record | None:
    path = record_path(engine_path)
    if not path.exists():
        return None
    remedy = "Copy it again, or delete it: the engine runs without it."
    try:
        with open(path, "rb") as file:
            facts = json.loads(file.read(_MAX_RECORD_BYTES))
        if facts["version"] != VERSION:
            raise EngineError(
                f"{path} has version {facts['version']}; this trt-deform reads version {VERSION}.",
                remedy,
            )
        for field in dataclasses.fields(Record):
            if type(facts[field.name]).__name__ != field.type:
                raise ValueError(f"{field.name} is not of type {field.type}")
        return Record(**{field.name: facts[field.name] for field in dataclasses.fields(Record)})
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise EngineError(f"The engine's side file {path} is damaged: {error}.", remedy) from error


def read(path: Path) -> tuple[bytes, Record | None]:
    """The plan and its record. Damage is caught here, because it can crash TensorRT."""
    try:
        with _locked(path.parent, fcntl.LOCK_SH):
            size = path.stat().st_size
            if size > MAX_BYTES:
                raise EngineError(
                    f"{path} has {size:,} bytes; the limit for an engine is {MAX_BYTES:,}.", REBUILD
                )
            plan, record = path.read_bytes(), read_record(path)
    except OSError as error:
        raise EngineError(f"Cannot read the engine {path}: {error.strerror}.", REBUILD) from error
    if not plan:
        raise EngineError(f"The engine file {path} is empty.", REBUILD)
    if plan[0] == 0x08:  # protobuf's tag for ir_version
        raise EngineError(f"{path} is an ONNX file, not a TensorRT engine.", REBUILD)
    remedy = f"Copy or build it again. If it was replaced on purpose, delete {record_path(path)}."
    if record and len(plan) < record.size:
        raise EngineError(
            f"The engine {path} is truncated: it has {len(plan):,} of {record.size:,} bytes.",
            remedy,
        )
    if record and zlib.crc32(plan) != record.crc32:
        raise EngineError(f"The engine {path} is damaged: its checksum has changed.", remedy)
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
        return "needs a plugin that is not loaded"
    return next((why for pattern, why in _DIAGNOSES if re.search(pattern, text)), "will not load")
