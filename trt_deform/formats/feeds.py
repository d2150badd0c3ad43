"""A model's inputs from the files, folders and `NAME=FILE` arguments of a command line."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence

import numpy as np

from trt_deform.errors import InputError

from . import arrays, destinations, examples, images
from .shapes import Shape, by_name, spell

#: Each example is run several times on the CPU and stored, so a larger folder is sampled.
MAX_FROM_FOLDER = 32
MAX_EXAMPLE_BYTES = 1 << 30


@dataclass(frozen=True)
class Slot:
    """What is known of an input. A size of -1 is open, and so is a shape or type of None."""

    shape: Shape | None = None
    dtype: np.dtype | None = None


@dataclass
class Sources:
    """The files for each input, and under "" those that were given without a name."""

    files: dict[str, list[Path]] = field(default_factory=dict)
    folders: bool = False
    skipped: list[Path] = field(default_factory=list)  # what else the folders hold
    #: For each of `files`, its page; None for a file that has only one, or stands by its first.
    pages: dict[str, list[int | None]] = field(default_factory=dict)

    @classmethod
    def parse(cls, arguments: Sequence[str], names: Sequence[str]) -> Sources:
        sources = cls()
        for argument in arguments:
            name, _, path = argument.partition("=")
            if os.path.exists(argument) or not (path and (name in names or os.path.exists(path))):
                name, path = "", argument
            found, others = expand(Path(path))
            sources.files.setdefault(name, []).extend(found)
            sources.skipped += others
            sources.folders |= os.path.isdir(path)
        return sources._paired()

    def _paired(self) -> Sources:
        counts = {name or "no name": len(found) for name, found in self.files.items()}
        if len(set(counts.values()) - {1}) > 1:
            raise InputError(
                "The files cannot be paired: "
                f"{', '.join(f'{count} with {name}' for name, count in counts.items())}.",
                "Give each input one file for all runs, or one for each.",
            )
        return self

    def paged(self) -> Sources:
        """With a run for every page of each TIFF file or animation."""
        result = Sources({}, self.folders, self.skipped)
        for name, found in self.files.items():
            for path in found:
                count = 1 if path.suffix.lower() in arrays.SUFFIXES else images.page_count(path)
                result.files.setdefault(name, []).extend([path] * count)
                result.pages.setdefault(name, []).extend(range(count) if count > 1 else [None])
        return result._paired()

    def entry(self, name: str, run: int) -> tuple[Path, int | None]:
        """The file and the page that an input has in a run."""
        index = run % len(self.files[name])
        return self.files[name][index], self.pages[name][index] if self.pages else None

    def sampled(self, most: int) -> Sources:
        """At most that many runs, evenly spaced, if folders give more."""
        count = len(self.leading)
        if not self.folders or count <= most:
            return self
        print(f"Using {most} of the {count} examples, evenly spaced")
        kept = [index * count // most for index in range(most)]
        files = {n: [f[i] for i in kept] if len(f) > 1 else f for n, f in self.files.items()}
        return Sources(files, True)

    @property
    def leading(self) -> list[Path]:
        """One file for each run, to call the run by."""
        return self.files.get(self.leader, [])

    @property
    def leader(self) -> str:
        return max(["", *self.files], key=lambda name: len(self.files.get(name, ())))


def _is_input(file: Path) -> bool:
    if file.suffix.lower() in arrays.SUFFIXES:
        return not destinations.EXAMPLES.is_named(file)
    return images.is_image(file)


def expand(
    path: Path, wanted: Callable[[Path], bool] = _is_input, kinds: str = "image, .npy or .npz file"
) -> tuple[list[Path], list[Path]]:
    """The file itself; or a folder's `wanted` files, and its other entries."""
    if not os.path.exists(path):
        raise InputError(f"There is no file {path}.", f"Name a folder, or an {kinds}.")
    if not path.is_dir():
        return [path], []
    found: list[Path] = []
    others: list[Path] = []
    for file in sorted(path.iterdir()):
        taken = file.is_file() and not file.name.startswith(".") and wanted(file)
        (found if taken else others).append(file)
    if not found:
        raise InputError(f"The folder {path} has no {kinds}.")
    return found, others


class Reader:
    """Reads files as the inputs `slots`. Images get their slot's shape and type."""

    def __init__(self, slots: Mapping[str, Slot], preprocessing: images.Preprocessing) -> None:
        self._slots, self._preprocessing = slots, preprocessing
        self._image_shapes: dict[str, Shape] = {}

    def runs(self, sources: Sources) -> Iterator[dict[str, np.ndarray]]:
        """The inputs of each run. A name with a single file has it in all of them."""
        named = by_name({n: found for n, found in sources.files.items() if n}, list(self._slots))
        fixed: dict[str, np.ndarray] = {}
        for name, found in named.items():
            fixed.update(self._read(*sources.entry(name, 0), [name]) if len(found) == 1 else {})
        unnamed = sources.files.get("", [])
        free = [name for name in self._slots if name not in named and name not in fixed]
        if unnamed and not free:
            raise InputError(f"No input is left for {unnamed[0]}: each has been given by name.")
        for index in range(len(sources.leading) or 1):
            inputs = self._read(*sources.entry("", index), free) if unnamed else {}
            for name, found in named.items():
                if len(found) > 1:
                    inputs.update(self._read(*sources.entry(name, index), [name]))
            yield {**inputs, **fixed}

    def examples(self, arguments: Sequence[str]) -> list[dict[str, np.ndarray]]:
        """Examples for export and rewrite. An examples file gives all of its own."""
        stored = [a for a in arguments if destinations.EXAMPLES.is_named(Path(a))]
        found = [case.inputs for path in stored for case in examples.read(Path(path))[0].cases]
        rest = [argument for argument in arguments if argument not in stored]
        size = 0
        sources = Sources.parse(rest, list(self._slots)).sampled(MAX_FROM_FOLDER)
        for inputs in self.runs(sources) if rest else ():
            found.append(inputs)
            size += sum(array.nbytes for array in inputs.values())
            if size > MAX_EXAMPLE_BYTES:
                raise InputError(
                    f"The example inputs exceed the limit of {MAX_EXAMPLE_BYTES:,} bytes.",
                    "Give fewer files, or smaller shapes.",
                )
        return [{name: self.typed(name, a) for name, a in inputs.items()} for inputs in found]

    def typed(self, name: str, array: np.ndarray) -> np.ndarray:
        dtype = self._slots.get(name, Slot()).dtype
        with np.errstate(invalid="ignore"):
            typed = np.array(array, dtype, order="C")
        if typed.dtype.kind != "f" and not np.array_equal(typed, array):
            raise InputError(
                f"The input {name!r} is {typed.dtype}, which cannot hold the given {array.dtype} "
                "values.",
                "Save the array in the input's type.",
            )
        return typed

    def _read(self, path: Path, page: int | None, names: Sequence[str]) -> dict[str, np.ndarray]:
        """The first of `names` that suits the file; or, from a .npz file, those that it names."""
        if path.suffix.lower() not in arrays.SUFFIXES:
            name = next((n for n in names if images.fits(self._slots[n].shape or ())), names[0])
            return {name: self._image(path, page or 0, name)}
        found = arrays.load_arrays(path)
        if len(found) == 1 and not found.keys() <= self._slots.keys():
            return {names[0]: next(iter(found.values()))}
        return found

    def _image(self, path: Path, page: int, name: str) -> np.ndarray:
        slot = self._slots[name]
        dtype = np.dtype(np.float32) if slot.dtype is None else slot.dtype
        if name not in self._image_shapes:
            shape = images.completed((-1,) * 4 if slot.shape is None else slot.shape, path)
            if np.prod(shape, dtype=float) * dtype.itemsize > arrays.MAX_BYTES:
                raise InputError(
                    f"An input of {spell(shape)} exceeds the limit of {arrays.MAX_BYTES:,} bytes.",
                    "Use a smaller batch or image.",
                )
            print(f"Images for {name}: {self._preprocessing.describe(shape, dtype)}")
            self._image_shapes[name] = shape
        return self._preprocessing.load(path, self._image_shapes[name], dtype, page)
