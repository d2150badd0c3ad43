"""Reading and writing ONNX files, with their external data."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import Iterator

import onnx
from onnx import numpy_helper

from trt_deform import examples, onnx_file
from trt_deform.errors import InputError
from trt_deform.files import PathLike, replacing, write_bytes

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
    data = onnx_file.read_bytes(path)
    try:
        model = onnx.load_model_from_string(data)
        external = any(t.data_location == t.EXTERNAL for t in _tensors(model.graph))
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
        if not model.graph.output or not model.opset_import:
            raise ValueError("it has no graph output or no opset")
        _check_wiring(model.graph, set())
        for tensor in _tensors(model.graph):
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"the tensor {tensor.name!r} has a negative size")
            numpy_helper.to_array(tensor)
    except Exception as error:  # protobuf, onnx and numpy each have their own types
        raise InputError(f"{path} is not a sound ONNX file: {error}.", DAMAGED_REMEDY) from error
    return model, external


def save_model(model: onnx.ModelProto, path: PathLike, external_data: bool = False) -> None:
    """Write `path` whole or not at all. Weights go beside it if asked, or if they must."""
    path = Path(path)
    kept = ""
    if external_data or too_large(model):
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        model, kept = copy, _move_weights_out(copy, path)
    write_bytes(path, model.SerializeToString(deterministic=True))
    for old in path.parent.iterdir():
        if old.name != kept and re.fullmatch(
            rf"{re.escape(path.name)}\.[0-9a-f]{{12}}\.data", old.name
        ):
            old.unlink(missing_ok=True)


def check_destination(path: PathLike) -> None:
    """Refuse, before the work is done, a path that the ONNX file must not be written to."""
    if Path(path).is_dir():
        raise InputError(f"Cannot write {path}: it is a folder.", "Name a file.")


def save_with_examples(
    model: onnx.ModelProto,
    path: PathLike,
    record: examples.Examples | None,
    external_data: bool = False,
) -> None:
    """Write the model and its examples file. Without `record`, an earlier one is removed."""
    save_model(model, path, external_data)
    if record:
        examples.save(path, record)
    else:
        examples.path_for(path).unlink(missing_ok=True)


def too_large(model: onnx.ModelProto) -> bool:
    return sum(len(tensor.raw_data) for tensor in _tensors(model.graph)) > _INLINE_LIMIT


def _move_weights_out(model: onnx.ModelProto, path: Path) -> str:
    """Two files cannot be replaced at once, so the weights' file is named after its contents:
    until the graph has been replaced too, the old graph still finds the old weights.
    """
    tensors = [t for t in model.graph.initializer if len(t.raw_data) >= _SMALLEST_EXTERNAL]
    if not tensors:
        return ""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.raw_data)
    name = f"{path.name}.{digest.hexdigest()[:12]}.data"
    with replacing(path.with_name(name)) as scratch, open(scratch, "wb") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % 64))
            offset, length = file.tell(), file.write(tensor.raw_data)
            onnx.external_data_helper.set_external_data(tensor, name, offset, length)
            tensor.ClearField("raw_data")
    return name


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
