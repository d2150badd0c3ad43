"""Reading and writing ONNX files, with their external data."""

from __future__ import annotations

import copy
import hashlib
import re
from pathlib import Path
from typing import BinaryIO, TypeVar

import onnx

from trt_deform import files
from trt_deform.errors import InputError, raise_if_exhausted
from trt_deform.files import PathLike
from trt_deform.formats import destinations, examples, onnx_file
from trt_deform.formats.arrays import write_archive
from trt_deform.formats.feeds import Slot
from trt_deform.formats.protobuf import varint

from . import offload, well_formed

_INLINE_LIMIT = onnx_file.MAX_BYTES - (128 << 20)
# Shape inference reads small tensors, and cannot read external ones.
_SMALLEST_EXTERNAL = 1024
DAMAGED_REMEDY = "Copy the file again, with any external data beside it, or export it again."

_Message = TypeVar("_Message", onnx.ModelProto, onnx.GraphProto)


def load_model(path: PathLike) -> onnx.ModelProto:
    """The model in `path`, with its external data read in."""
    return read(path)[0]


def read(path: PathLike) -> tuple[onnx.ModelProto, bool]:
    """The model in `path`, and whether it had external data."""
    path = Path(path)
    try:
        model = onnx.load_model_from_string(onnx_file.read_bytes(path))
        external = any(t.data_location == t.EXTERNAL for t in well_formed.tensors(model.graph))
        onnx.load_external_data_for_model(model, str(files.beside_weights(path).absolute().parent))
        well_formed.check(model)
    except InputError:
        raise
    except Exception as error:  # protobuf, onnx and numpy each have their own types
        raise_if_exhausted(error, f"Cannot read {path}")
        raise InputError(f"{path} is not a sound ONNX file: {error}.", DAMAGED_REMEDY) from error
    return offload.move_out(model), external


def input_slots(model: onnx.ModelProto) -> dict[str, Slot]:
    """The shape and the type of each input that the model must be given."""
    graph = model.graph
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
    return sum(map(offload.size, well_formed.tensors(model.graph))) > _INLINE_LIMIT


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
        tensors = [t for t in model.graph.initializer if offload.size(t) >= _SMALLEST_EXTERNAL]
    beside = [_weights_path(real, tensors)] if tensors else []
    sides = [examples.path_for(path)] if record else []
    with files.replacing_together([path, *sides, *beside], remove) as scratches:
        pattern = rf"{re.escape(real.name)}\.[0-9a-f]{{12}}\.data"
        earlier = {old for old in real.parent.iterdir() if re.fullmatch(pattern, old.name)}
        if beside:
            _move_weights_out(tensors, scratches[-1], beside[0].name)
        with open(scratches[0], "wb") as file:
            _write(model, file)
        if record:
            write_archive(scratches[1], examples.pack(path, record, files.digest(scratches[0])))
    for old in earlier.difference(beside):
        old.unlink(missing_ok=True)


def _weights_path(path: Path, tensors: list[onnx.TensorProto]) -> Path:
    """Named after its contents, so that the graph's checksum covers the weights, and the old graph
    finds the old weights until it has been replaced too.
    """
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(offload.with_data(tensor).raw_data)
    return path.with_name(f"{path.name}.{digest.hexdigest()[:12]}.data")


def _move_weights_out(tensors: list[onnx.TensorProto], scratch: Path, name: str) -> None:
    with open(scratch, "wb") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % 64))
            offset, length = file.tell(), file.write(offload.with_data(tensor).raw_data)
            tensor.raw_data = b""  # onnx demands the field
            onnx.external_data_helper.set_external_data(tensor, name, offset, length)
            tensor.ClearField("raw_data")


def _write(model: onnx.ModelProto, file: BinaryIO) -> None:
    """The bytes that protobuf would give for the whole model, one offloaded weight at a time."""
    initializers = model.graph.initializer
    if not any(map(offload.is_offloaded, initializers)):
        file.write(model.SerializeToString(deterministic=True))
        return

    def entry(tensor: onnx.TensorProto) -> bytes:
        return onnx.GraphProto(initializer=[offload.with_data(tensor)]).SerializeToString()

    before, after = _around(model, model.GRAPH_FIELD_NUMBER)
    nodes, rest = _around(model.graph, model.graph.INITIALIZER_FIELD_NUMBER)
    length = len(nodes) + sum(len(entry(tensor)) for tensor in initializers) + len(rest)
    # A field starts with its number and wire type, 2, and then its length.
    file.writelines([before, varint(model.GRAPH_FIELD_NUMBER << 3 | 2), varint(length), nodes])
    file.writelines(map(entry, initializers))
    file.writelines([rest, after])


def _around(message: _Message, number: int) -> tuple[bytes, bytes]:
    """The serialised fields that come before the field `number`, and those after it."""
    before, after = copy.deepcopy(message), copy.deepcopy(message)
    for field, _ in message.ListFields():
        if field.number >= number:
            before.ClearField(field.name)
        if field.number <= number:
            after.ClearField(field.name)
    return before.SerializeToString(), after.SerializeToString()
