"""Opens a checkpoint of any format, and lists its tensors under dotted names."""

from __future__ import annotations

import io
import pickle
import re
import shlex
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from trt_deform.errors import InputError, raise_if_exhausted

from . import unpickling
from .unpickling import Inert

MAX_ENTRIES = 1_000_000
MAX_DEPTH = 64
#: What accelerate and transformers call the weights in a folder.
_IN_A_FOLDER = ("model.safetensors", "pytorch_model.bin")
_OLD_FORMAT = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
SAVE_TENSORS = "Save the tensors alone, with torch.save(model.state_dict(), path)."


@dataclass
class Entry:
    #: A tensor or an array, or whatever a module's get_extra_state gave.
    value: object
    #: The path of the dict or the outermost module that holds it.
    holder: str


@dataclass
class Contents:
    """Every path is empty or ends in a dot, so that a path and a name join by addition."""

    entries: dict[str, Entry] = field(default_factory=dict)
    #: The versions by which modules read weights of their older forms, by each module's path.
    versions: dict[str, object] = field(default_factory=dict)
    #: The class of each outermost pickled module, by its path.
    modules: dict[str, str] = field(default_factory=dict)
    #: The classes and functions that were not loaded.
    skipped: set[str] = field(default_factory=set)
    #: All that the file holds, for `member`.
    root: object = None


def read(path: Path) -> Contents:
    if path.is_dir():
        path = next((path / name for name in _IN_A_FOLDER if (path / name).is_file()), path)
    if not path.is_file():
        remedy = f"Name a file, or a folder with {' or '.join(_IN_A_FOLDER)}."
        raise InputError(f"There is no weights file {path}.", remedy if path.is_dir() else "")
    with path.open("rb") as file:
        start = file.read(64)
    if start.lstrip(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        raise InputError(
            f"{path} is a git-lfs pointer: the weights themselves were never downloaded.",
            f"Install Git LFS, and run `git -C {shlex.quote(str(path.parent))} lfs pull`.",
        )
    walk = _Walk(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            walk.contents.root = _load(path, start)
            walk.visit(walk.contents.root, "", "")
    except InputError:
        raise
    except Exception as error:  # pickle, zip and safetensors each have their own
        # torch asks for the size that a file states, which cannot be more than the file has.
        asked = re.search(r"tried to allocate (\d+) bytes", str(error))
        if not asked or int(asked[1]) <= path.stat().st_size:
            raise_if_exhausted(error, f"Cannot load {path}")
        if "TorchScript archives" in str(error):
            raise InputError(
                f"{path} is a TorchScript program, whose loading would run code.", SAVE_TENSORS
            ) from error
        reason = str(error).strip().partition("\n")[0].partition(". ")[0][:200]
        raise InputError(
            f"Cannot load {path}: it is damaged, or is no checkpoint "
            f"({type(error).__name__}{reason and ': '}{reason}).",
            "Copy or download it again. It must come from torch.save, pickle or safetensors.",
        ) from error
    return walk.contents


def member(holder: object, key: str) -> object:
    """An entry of a dict in a checkpoint, also where its class was not loaded; None if absent."""
    items = holder.items if isinstance(holder, Inert) else holder
    return items.get(key) if isinstance(items, Mapping) else None


def _load(path: Path, start: bytes) -> object:
    with unpickling.BoundedReader(io.FileIO(path)) as file:
        if start.startswith(b"PK\x03\x04") or _OLD_FORMAT in start:
            try:
                return torch.load(file, map_location="cpu", weights_only=True)
            except (pickle.UnpicklingError, UnicodeDecodeError):
                file.seek(0)
                return unpickling.load_torch(file)
        if start[4:9] != b"\0\0\0\0{":  # the end of safetensors' header length, and its JSON
            return unpickling.load_pickle(file)
    from safetensors.torch import load_file

    return load_file(path)


class _Walk:
    def __init__(self, path: Path) -> None:
        self.path, self.contents = path, Contents()
        self._count = 0
        self._inside: set[int] = set()
        # What is shared is visited under each of its names, unless it proved to hold no tensor.
        self._without_tensors: set[int] = set()

    def visit(self, value: object, path: str, holder: str, in_module: bool = False) -> None:
        if isinstance(value, Inert) and (array := unpickling.as_array(value)) is not None:
            value = array
        if isinstance(value, (Tensor, np.ndarray)) or path.endswith("_extra_state."):
            self._add(path[:-1], Entry(value, holder))
            return
        known = id(value) in self._inside or id(value) in self._without_tensors
        if known or len(self._inside) > MAX_DEPTH:
            return
        if not isinstance(value, (Mapping, list, tuple, Inert)):
            return
        before, holder = self._count, holder if in_module else path
        if isinstance(value, Inert):
            self.contents.skipped.add(value.origin)
            if value.is_module and not in_module:
                self.contents.modules[path], in_module = value.origin, True
        if isinstance(versions := getattr(value, "_metadata", None), Mapping):
            for name, version in versions.items():
                self.contents.versions[f"{path}{name}." if name else path] = version
        self._inside.add(id(value))
        for key, child in _children(value):
            self.visit(child, f"{path}{key}.", holder, in_module)
        self._inside.remove(id(value))
        if self._count == before:
            self._without_tensors.add(id(value))

    def _add(self, name: str, entry: Entry) -> None:
        self._count += 1
        if self._count > MAX_ENTRIES:
            raise InputError(f"{self.path} has more than {MAX_ENTRIES:,} tensors.", SAVE_TENSORS)
        self.contents.entries[name] = entry


def _children(value: Mapping | list | tuple | Inert) -> Iterable[tuple[object, object]]:
    if isinstance(value, Mapping):
        return [(k, child) for k, child in value.items() if isinstance(k, (str, int))]
    if not isinstance(value, Inert):
        return enumerate(value)
    if not value.is_module:
        return _children({**dict(enumerate(value.arguments)), **value.attributes, **value.items})
    transient = value.attributes.get("_non_persistent_buffers_set")
    return [
        (name, child)
        for part in unpickling.MODULE_PARTS
        for name, child in _children(value.attributes[part])  # type: ignore[arg-type]
        if not (isinstance(transient, set) and name in transient)
    ]
