"""`trt-deform run`: arrays and images from files, through an engine, to files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np

from . import images
from .arrays import load_arrays, write_archive
from .engine import Engine
from .errors import InputError
from .files import replacing
from .shapes import Shape, by_name, spell

_ARRAYS = (".npy", ".npz")


def run(
    engine: Engine,
    arguments: Sequence[str],
    output: Path | None,
    preprocessing: images.Preprocessing,
    shapes: Mapping[str, Shape],
) -> None:
    """Run once for each file; an argument `NAME=FILE` gives that input to every run instead."""
    reader = _Reader(engine, preprocessing, shapes)
    fixed: dict[str, np.ndarray] = {}
    files: list[Path] = []
    several = False
    for argument in arguments:
        name, _, rest = argument.partition("=")
        if (
            rest
            and not os.path.exists(argument)
            and (name in engine.inputs or os.path.exists(rest))
        ):
            by_name({name: rest}, list(engine.inputs))
            fixed.update(reader.read(Path(rest), name))
        else:
            files += _expand(Path(argument))
            several |= os.path.isdir(argument) or len(files) > 1
    free = [name for name in engine.inputs if name not in fixed]
    if files and not free:
        raise InputError(f"No input is left for {files[0]}: each has been given by name.")
    destinations = _destinations(files, output, several, arguments)
    for index, destination in enumerate(destinations):
        inputs = {**reader.read(files[index], free[0]), **fixed} if files else fixed
        outputs = engine(inputs)
        print(files[index] if files else engine.path)
        for name, array in outputs.items():
            print(f"  {name}: {_summary(array)}")
        if destination:
            _save(destination, outputs)
            print(f"  saved in {destination}")


def _expand(path: Path) -> list[Path]:
    if not os.path.exists(path):
        raise InputError(f"There is no file {path}.", "Name a .npy, .npz or image, or a folder.")
    if not path.is_dir():
        return [path]
    found = [
        file
        for file in sorted(path.iterdir())
        if file.suffix.lower() in images.SUFFIXES + _ARRAYS
        and file.is_file()
        and not file.name.startswith(".")
    ]
    if not found:
        raise InputError(f"The folder {path} has no image, .npy or .npz file.")
    return found


def _destinations(
    files: Sequence[Path], output: Path | None, several: bool, arguments: Sequence[str]
) -> Sequence[Path | None]:
    if output is None:
        return [None] * (len(files) or 1)
    if several and output.suffix.lower() in _ARRAYS:
        raise InputError(f"Several runs cannot be saved in {output}.", "Give -o a folder.")
    paths = [output]
    if several or output.is_dir():
        paths = [output / f"{file.name}.npz" for file in files] or [output / "outputs.npz"]
    read = [*files, *(Path(argument.partition("=")[2]) for argument in arguments)]
    written = {path.resolve() for path in paths}
    if len(written) < len(paths) or written & {path.resolve() for path in read}:
        raise InputError(
            f"Saving in {output} would overwrite an input, or another input's results.",
            "Name another output, and give the inputs distinct file names.",
        )
    return paths


class _Reader:
    def __init__(
        self, engine: Engine, preprocessing: images.Preprocessing, shapes: Mapping[str, Shape]
    ) -> None:
        self._specs, self._preprocessing = engine.inputs, preprocessing
        self._shapes = by_name(shapes, list(engine.inputs))
        self._described: set[str] = set()

    def read(self, path: Path, name: str) -> dict[str, np.ndarray]:
        """The input `name`; or, from a .npz file, the inputs that it names."""
        if path.suffix.lower() not in _ARRAYS:
            return {name: self._image(path, name)}
        arrays = load_arrays(path)
        if len(arrays) == 1 and not arrays.keys() <= self._specs.keys():
            return {name: next(iter(arrays.values()))}
        return arrays

    def _image(self, path: Path, name: str) -> np.ndarray:
        spec = self._specs[name]
        smallest, usual, _ = spec.range
        batch_axes = max(len(usual) - 3, 0)
        single = (*(max(size, 1) for size in smallest[:batch_axes]), *usual[batch_axes:])
        shape = self._shapes.get(name, single)
        spec.check_shape(shape)
        if name not in self._described:
            self._described.add(name)
            print(f"Images for {name}: {self._preprocessing.describe(shape, spec.dtype)}")
        return self._preprocessing.load(path, shape, spec.dtype)


def _summary(array: np.ndarray) -> str:
    text = f"{spell(array.shape)} {array.dtype}"
    if array.size:
        text += f", from {float(array.min()):.4g} to {float(array.max()):.4g}"
    if array.size and array.ndim == 2 and len(array) <= 8:
        text += f", largest at {', '.join(map(str, array.argmax(1)))}"
    return text


def _save(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    single = path.suffix.lower() == ".npy"
    if single and len(arrays) > 1:
        raise InputError(f"{path} cannot hold {len(arrays)} outputs.", "Name a .npz file.")
    with replacing(path) as scratch:
        if single:
            with open(scratch, "wb") as file:
                np.save(file, next(iter(arrays.values())))
        else:
            write_archive(scratch, arrays)
