"""`trt-deform run`: arrays and images from files, through an engine, to files."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.files import replacing
from trt_deform.formats import arrays, destinations, feeds, frames, images
from trt_deform.formats.shapes import Shape, by_name, spell
from trt_deform.runtime.engine import Engine
from trt_deform.runtime.tensors import TensorSpec


def run(
    engine: Engine,
    arguments: Sequence[str],
    output: Path | None,
    preprocessing: images.Preprocessing,
    shapes: Mapping[str, Shape],
) -> None:
    """Run once for each file; an argument `NAME=FILE` gives that input to every run instead."""
    if frames.is_packed(engine.inputs, engine.outputs):
        given = feeds.Sources.parse(arguments, list(engine.inputs)).files.values()
        if any(file.suffix.lower() not in arrays.SUFFIXES for files in given for file in files):
            raise frames.picture_refusal(engine.path)
    sizes = by_name(shapes, list(engine.inputs))
    slots = {name: _slot(spec, sizes.get(name)) for name, spec in engine.inputs.items()}
    sources = feeds.Sources.parse(arguments, list(slots)).paged()
    several = sources.folders or len(sources.leading) > 1
    count = len(sources.leading) if several or "" in sources.files else 0
    titles = [sources.entry(sources.leader, index) for index in range(count)]
    paths = _destinations(sources, titles, output, several) if output else []
    if paths and paths[0].suffix.lower() == ".npy" and len(engine.outputs) > 1:
        raise InputError(
            f"{output} cannot hold {len(engine.outputs)} outputs.", "Name a .npz file."
        )
    for path in filter(Path.exists, paths):
        _check_is_no_input(path, engine)
    for path in sources.skipped:
        skip(path, "it is not an image, a .npy or a .npz file")
    for index, inputs in enumerate(feeds.Reader(slots, preprocessing).runs(sources)):
        outputs = engine(inputs)
        print(title(*titles[index]) if titles else engine.path)
        for name, array in outputs.items():
            print(f"  {name}: {_summary(array)}")
        if paths:
            _save(paths[index], outputs, tidy=not index)
            print(f"  saved in {paths[index]}")


def title(path: Path, frame: int | None) -> str:
    return str(path) if frame is None else f"{path}, frame {frame}"


def skip(path: Path, why: str) -> None:
    why = "it is a folder" if path.is_dir() else "it is hidden" if path.name[0] == "." else why
    print(f"Skipped {path}: {why}.", file=sys.stderr)


def _slot(spec: TensorSpec, shape: Shape | None) -> feeds.Slot:
    """Images get the shape that was asked for, or the usual size in the smallest batch."""
    if shape is None:
        smallest, usual, _ = spec.range
        batch_axes = max(len(usual) - 3, 0)
        shape = (*(max(size, 1) for size in smallest[:batch_axes]), *usual[batch_axes:])
    else:
        spec.check_shape(shape)
    return feeds.Slot(shape, spec.dtype)


def _destinations(
    sources: feeds.Sources, titles: Sequence[tuple[Path, int | None]], output: Path, several: bool
) -> list[Path]:
    if several and output.suffix.lower() in arrays.SUFFIXES:
        raise InputError(f"Several runs cannot be saved in {output}.", "Give -o a folder.")
    paths = [output]
    if several or output.is_dir():
        names = [file.name if page is None else f"{file.name}.{page}" for file, page in titles]
        paths = [output / f"{name}.npz" for name in names or ["outputs"]]
    for path in paths:
        destinations.check(path, destinations.ARRAYS)
    read = {file.resolve() for found in sources.files.values() for file in found}
    written = {path.resolve() for path in paths}
    if len(written) < len(paths) or written & read:
        raise InputError(
            f"Saving in {output} would overwrite an input, or another input's results.",
            "Name another output, and give the inputs distinct file names.",
        )
    return paths


def _check_is_no_input(path: Path, engine: Engine) -> None:
    """`-o frames/*.npy` names the first of the inputs as the output."""
    try:
        held = arrays.load_arrays(path)
    except InputError:
        return

    def suit(specs: Mapping[str, TensorSpec]) -> bool:
        if "" not in held:
            return held.keys() <= specs.keys()
        shape = held[""].shape
        return any(
            len(spec.shape) == len(shape) and all(a in (-1, b) for a, b in zip(spec.shape, shape))
            for spec in specs.values()
        )

    if suit(engine.inputs) and not suit(engine.outputs):
        raise InputError(
            f"Saving in {path} would overwrite arrays that are an input of {engine.path}.",
            "Name another output, or move that file away first.",
        )


def _summary(array: np.ndarray) -> str:
    text = f"{spell(array.shape)} {array.dtype}"
    if array.size:
        text += f", from {float(array.min()):.4g} to {float(array.max()):.4g}"
    if array.size and array.ndim == 2 and len(array) <= 8:
        text += f", largest at {', '.join(map(str, array.argmax(1)))}"
    return text


def _save(path: Path, outputs: Mapping[str, np.ndarray], tidy: bool) -> None:
    with replacing(path, tidy) as scratch:
        if path.suffix.lower() == ".npy":
            arrays.write_array(scratch, next(iter(outputs.values())))
        else:
            arrays.write_archive(scratch, outputs)
