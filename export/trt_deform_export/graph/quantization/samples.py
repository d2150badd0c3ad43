"""The inputs to calibrate on. Each is read when it is needed, so only one is in memory."""

from __future__ import annotations

import os
import sys
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Callable, Dict, Iterable, Iterator, Mapping, Sequence, TypeVar, Union, cast

import numpy as np
import onnx
from numpy.typing import ArrayLike
from tqdm import tqdm

from trt_deform.errors import InputError
from trt_deform.files import PathLike
from trt_deform.formats import arrays, feeds, images
from trt_deform.formats.shapes import Shape, spell
from trt_deform_export.graph.ir.onnx_runtime import typed_inputs
from trt_deform_export.graph.ir.storage import input_slots

Arrays = Dict[str, np.ndarray]
_Item = Union[PathLike, ArrayLike, Mapping[str, ArrayLike]]
_Each = TypeVar("_Each")
Calibration = Union[_Item, Iterable[_Item]]

#: More inputs than this hardly move a range.
MOST = 500
_GIVE = "Give a folder of images like those that the model will see, or arrays of its inputs."


class Samples:
    """The calibration inputs, by index.

    Args:
        shapes: what images are resized to, for the inputs whose sizes are open.
        scratch: a folder for the arrays of a source that can be read only once.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        shapes: Mapping[str, Shape],
        preprocessing: images.Preprocessing,
        scratch: Path,
        progress: bool,
    ) -> None:
        self._model, self._scratch = model, scratch
        self._slots = input_slots(model)
        sized = {n: feeds.Slot(shapes.get(n, s.shape), s.dtype) for n, s in self._slots.items()}
        self._reader = feeds.Reader(sized, preprocessing)
        self._loaders: list[Callable[[], Arrays]] = []
        self._reads_images, self._progress = False, progress
        self.notes: list[str] = []

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Arrays:
        return typed_inputs(self._model, self.given(index))

    @property
    def count(self) -> int:
        """How many there are of `given`."""
        return len(self._loaders)

    def given(self, number: int) -> Arrays:
        """One of the user's inputs, before any batching."""
        found = {n: self._reader.typed(n, array) for n, array in self._loaders[number]().items()}
        if not all(np.isfinite(array).all() for array in found.values()):
            raise InputError(f"Calibration input {number + 1} has NaN or an infinity.", _GIVE)
        return found

    @property
    def scales_images(self) -> bool:
        """Whether image files are normalised, with `preprocessing`."""
        slots = [slot for slot in self._slots.values() if images.fits(slot.shape or ())]
        return self._reads_images and np.dtype([*slots, feeds.Slot()][0].dtype).kind == "f"

    def spread(self, most: int) -> list[int]:
        """The indices of at most that many, evenly spaced."""
        return sorted({index * len(self) // most for index in range(most)})

    def each(self, title: str, most: int = MOST) -> Iterator[Arrays]:
        """The inputs of `spread`, with a progress bar."""
        return (self[index] for index in self.with_progress(self.spread(most), title, "input"))

    def with_progress(self, items: Sequence[_Each], title: str, unit: str) -> Iterator[_Each]:
        interval = 0.1 if sys.stderr.isatty() else 15
        with tqdm(items, title, unit=unit, mininterval=interval, disable=not self._progress) as bar:
            yield from bar

    def add(self, given: Calibration) -> None:
        if isinstance(given, (str, os.PathLike, Mapping)) or hasattr(given, "__array__"):
            given = [cast(_Item, given)]
        if not isinstance(given, Iterable):
            raise InputError(f"Cannot calibrate on {type(given).__name__}.", _GIVE)
        if not isinstance(given, Sequence):
            self._add_stream(given)
        elif given and all(isinstance(item, (str, os.PathLike)) for item in given):
            self._add_files(list(map(str, given)))
        else:
            for item in given:
                self._add_batches(partial(self._named, item))
        if not self._loaders:
            raise InputError("There is nothing to calibrate on.", _GIVE)
        if self.count > MOST:
            self.notes.append(f"Used {MOST} of the {self.count} inputs, evenly spaced.")
            self._loaders = [self._loaders[index * self.count // MOST] for index in range(MOST)]

    def _add_stream(self, given: Iterable[_Item]) -> None:
        items = iter(given)
        for number, item in enumerate(islice(items, MOST)):
            if isinstance(item, (str, os.PathLike)):  # as from Path.glob, in any order
                self._add_files(sorted(map(str, [item, *items])))
                return
            path = self._scratch / f"{number}.npz"
            arrays.write_archive(path, self._named(item))
            self._add_batches(partial(self._stored, path))
            if self.count >= MOST:
                self.notes.append(f"Read the first {self.count} inputs, and no further.")
                return

    def _add_files(self, arguments: Sequence[str]) -> None:
        sources = feeds.Sources.parse(arguments, list(self._slots)).paged()
        if count := len(sources.skipped):
            self.notes.append(f"Skipped {count} other entries, such as {sources.skipped[0]}.")

        @lru_cache(maxsize=1)
        def read(index: int) -> Arrays:
            one = feeds.Sources()
            for name in sources.files:
                path, page = sources.entry(name, index)
                one.files[name], one.pages[name] = [path], [page]
            return next(self._reader.runs(one))

        for index, path in enumerate(sources.leading):
            if path.suffix.lower() in arrays.SUFFIXES:
                self._add_batches(partial(read, index))
            else:
                page = sources.entry(sources.leader, index)[1] or 0
                self._add_image(path, page, partial(read, index))

    def _add_image(self, path: Path, page: int, as_inputs: Callable[[], Arrays]) -> None:
        self._loaders.append(as_inputs)
        self._reads_images = True

    @staticmethod
    @lru_cache(maxsize=1)
    def _stored(path: Path) -> Arrays:
        return arrays.load_arrays(path)

    def _named(self, item: object) -> Arrays:
        if not isinstance(item, Mapping):
            parts = item if isinstance(item, (tuple, list)) else [item]
            if len(parts) != len(self._slots):
                raise InputError(
                    f"The model takes {', '.join(self._slots)}, and a calibration input has "
                    f"{len(parts)} part{'s' * (len(parts) != 1)}.",
                    "Give the arrays by name, and leave labels out.",
                )
            item = dict(zip(self._slots, parts))
        try:
            found = {name: np.asarray(item[name]) for name in self._slots if name in item}
        except (TypeError, ValueError, RuntimeError) as error:  # the last is torch's
            raise InputError(f"A calibration input is no array: {error}", _GIVE) from error
        for name, array in found.items():
            if array.dtype.kind not in "biuf":
                raise InputError(f"The input {name!r} holds {array.dtype}, not numbers.", _GIVE)
        return found

    def _add_batches(self, load: Callable[[], Arrays]) -> None:
        def part(index: int) -> Arrays:
            return {name: parts[index % len(parts)] for name, parts in self._split(load())}

        counts = {name: len(parts) for name, parts in self._split(load())}
        if len(set(counts.values()) - {1}) > 1:
            listed = ", ".join(f"{count} for {name}" for name, count in counts.items())
            raise InputError(f"The arrays cannot be paired: {listed}.", "Give as many for each.")
        count = max(counts.values(), default=1) * (0 not in counts.values())
        self._loaders += [partial(part, index) for index in range(count)]

    def _split(self, found: Arrays) -> Iterator[tuple[str, np.ndarray]]:
        """Each array with a first axis that counts runs. A batch, if it may vary, becomes 1."""
        for name in found.keys() & self._slots.keys():
            array, shape = found[name], self._slots[name].shape
            if shape is not None and array.ndim == len(shape) + 1:
                yield name, array
            elif not shape:
                yield name, array[None]
            elif array.ndim == len(shape) - 1:
                yield name, np.broadcast_to(array, (1, abs(shape[0]), *array.shape))
            elif array.ndim != len(shape) or len(array) % shape[0]:
                raise InputError(
                    f"The input {name!r} must be {spell(shape)}, or a stack of such; "
                    f"got {spell(array.shape)}.",
                    _GIVE,
                )
            elif shape[0] < 0 and len(self._slots) > 1:  # its first axis may be no batch
                yield name, array[None]
            else:
                size = abs(shape[0])
                yield name, array.reshape(len(array) // size, size, *array.shape[1:])
