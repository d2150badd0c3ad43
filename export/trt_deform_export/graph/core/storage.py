"""Reading and writing ONNX files, with their external data."""

from __future__ import annotations

import copy
import hashlib
import re
from pathlib import Path
from typing import Iterator

import onnx
from onnx import numpy_helper

from trt_deform import files
from trt_deform.errors import InputError, raise_if_exhausted
from trt_deform.files import PathLike
from trt_deform.formats import destinations, examples, onnx_file
from trt_deform.formats.arrays import write_archive
from trt_deform.formats.feeds import Slot

_INLINE_LIMIT = onnx_file.MAX_BYTES - (128 << 20)
# Shape inference reads small tensors, and cannot read external ones.
_SMALLEST_EXTERNAL = 1024
DAMAGED_REMEDY = "Copy the file again, with any external data beside it, or export it again."


def load_model(path: PathLike) -> onnx.ModelProto:
    """The model in `path`, with its external data read in."""
    return read(path)[0]


def read(path: PathLike) -> tuple[onnx.ModelProto, bool]:
    """The model in `path`, and whether it had external data."""
    path = Path(path)
    try:
        data = onnx_file.read_bytes(path)
        model = onnx.load_model_from_string(data)
        external = any(t.data_location == t.EXTERNAL for t in _tensors(model.graph))
        onnx.load_external_data_for_model(model, str(files.beside_weights(path).absolute().parent))
        if not model.graph.output or not model.opset_import:
            raise ValueError("it has no graph output or no opset")
        _check_wiring(model.graph, set())
        for tensor in _tensors(model.graph):
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"the tensor {tensor.name!r} has a negative size")
            numpy_helper.to_array(tensor)
    except InputError:
        raise
    except Exception as error:  # protobuf, onnx and numpy each have their own types
        raise_if_exhausted(error, f"Cannot read {path}")
        raise InputError(f"{path} is not a sound ONNX file: {error}.", DAMAGED_REMEDY) from error
    return model, external


def declared_inputs(path: PathLike) -> dict[str, Slot]:
    """The shape and the type of each input that the model in `path` must be given."""
    graph = load_model(path).graph
    constants = {tensor.name for tensor in graph.initializer}
    known = onnx.helper.get_all_tensor_dtypes()
    slots = {}
    for info in (info for info in graph.input if info.name not in constants):
        declared = info.type.tensor_type
        shape = tuple(dim.dim_value if dim.dim_value > 0 else -1 for dim in declared.shape.dim)
        kind = declared.elem_type
        slots[info.name] = Slot(
            shape if declared.HasField("shape") else None,
            onnx.helper.tensor_dtype_to_np_dtype(kind) if kind in known else None,
        )
    return slots


def save_model(model: onnx.ModelProto, path: PathLike, external_data: bool = False) -> None:
    """Write `path` whole or not at all. Weights go beside it if asked, or if they must."""
    destinations.check(path, destinations.ONNX)
    _save(model, path, external_data, None, [])


def check_destination(path: PathLike) -> None:
    """Refuse, before the work is done, a path that the ONNX file must not be written to."""
    destinations.check(path, destinations.ONNX)
    destinations.check(examples.path_for(path), destinations.EXAMPLES)


def save_with_examples(
    model: onnx.ModelProto,
    path: PathLike,
    record: examples.Examples | None,
    external_data: bool = False,
) -> None:
    """Write the model and its examples, or neither. Without `record`, earlier ones are removed."""
    check_destination(path)
    _save(model, path, external_data, record, [] if record else [examples.path_for(path)])


def too_large(model: onnx.ModelProto) -> bool:
    return sum(len(tensor.raw_data) for tensor in _tensors(model.graph)) > _INLINE_LIMIT


def _save(
    model: onnx.ModelProto,
    path: PathLike,
    external_data: bool,
    record: examples.Examples | None,
    remove: list[Path],
) -> None:
    real = files.followed(path)
    tensors = []
    if external_data or too_large(model):
        model = copy.deepcopy(model)
        tensors = [t for t in model.graph.initializer if len(t.raw_data) >= _SMALLEST_EXTERNAL]
    weights = [_weights_path(real, tensors)] if tensors else []
    sides = [examples.path_for(path)] if record else []
    with files.replacing_together([path, *sides, *weights], remove) as scratches:
        pattern = rf"{re.escape(real.name)}\.[0-9a-f]{{12}}\.data"
        earlier = {old for old in real.parent.iterdir() if re.fullmatch(pattern, old.name)}
        if weights:
            _move_weights_out(tensors, scratches[-1], weights[0].name)
        scratches[0].write_bytes(model.SerializeToString(deterministic=True))
        if record:
            write_archive(scratches[1], examples.pack(path, record, files.digest(scratches[0])))
    for old in earlier.difference(weights):
        old.unlink(missing_ok=True)


def _weights_path(path: Path, tensors: list[onnx.TensorProto]) -> Path:
    """Named after its contents, so that the graph's checksum covers the weights, and the old graph
    finds the old weights until it has been replaced too.
    """
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.raw_data)
    return path.with_name(f"{path.name}.{digest.hexdigest()[:12]}.data")


def _move_weights_out(tensors: list[onnx.TensorProto], scratch: Path, name: str) -> None:
    with open(scratch, "wb") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % 64))
            offset, length = file.tell(), file.write(tensor.raw_data)
            onnx.external_data_helper.set_external_data(tensor, name, offset, length)
            tensor.ClearField("raw_data")


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for subgraph in _subgraphs(node):
            yield from _tensors(subgraph)


def _check_wiring(graph: onnx.GraphProto, outer: set[str]) -> None:
    """onnx's checker would also refuse the foreign nodes that rewrite is there to replace."""
    defined = {info.name for info in graph.input} | {t.name for t in graph.initializer}
    for node in graph.node:
        for name in filter(None, node.output):
            if name in defined:
                raise ValueError(f"the tensor {name!r} is defined twice")
            defined.add(name)
    defined |= outer
    used = [name for node in graph.node for name in node.input if name]
    for name in used + [info.name for info in graph.output]:
        if name not in defined:
            raise ValueError(f"the tensor {name!r} is used but never defined")
    for node in graph.node:
        for subgraph in _subgraphs(node):
            _check_wiring(subgraph, defined)
            # The main graph is sorted on loading, which finds any cycle in it.
            later = {name for inner in subgraph.node for name in inner.output if name}
            for inner in subgraph.node:
                if later.intersection(inner.input):
                    raise ValueError(f"the subgraph of {node.name!r} is out of order")
                later.difference_update(inner.output)
