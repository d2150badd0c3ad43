"""Peers that are TensorRT engines: its own plugins, and the node lowered to GridSample."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, Sequence

import numpy as np

from trt_deform import build_engine
from trt_deform.library import abi, backend
from trt_deform.operators import nodes
from trt_deform.operators.decode import Decode
from trt_deform.operators.frame import Placement

from .gpu import ExactBuffer, new_stream, time_graph
from .peer import Candidate
from .workloads import POINTS, Workload

if TYPE_CHECKING:
    from tensorrt import IHostMemory

trt = backend.tensorrt()
trt.init_libnvinfer_plugins(backend.logger(), "")


def candidate(plan: bytes | IHostMemory, inputs: Sequence[np.ndarray], read: int = 0) -> Candidate:
    """`inputs` are in the engine's order, and `read` is the index of the output to check."""
    engine = trt.Runtime(backend.logger()).deserialize_cuda_engine(plan)
    context, stream = engine.create_execution_context(), new_stream()
    names = list(map(engine.get_tensor_name, range(engine.num_io_tensors)))
    outputs = [
        np.empty(
            tuple(engine.get_tensor_shape(n)), backend.numpy_dtype(engine.get_tensor_dtype(n), n)
        )
        for n in names[len(inputs) :]
    ]
    buffers = list(map(ExactBuffer.of, [*inputs, *outputs]))
    for name, buffer in zip(names, buffers):
        context.set_tensor_address(name, buffer.address)

    def time() -> float:
        result = buffers[len(inputs) + read]
        return time_graph(lambda: context.execute_async_v3(stream), stream, result.poison)

    like = outputs[read]
    return Candidate(time, lambda: buffers[len(inputs) + read].read(like.shape, like.dtype))


def _plugin_engine(
    name: str,
    inputs: Sequence[np.ndarray],
    cublas: bool = False,
    read: int = 0,
    **attributes: float | Sequence[int],
) -> list[Candidate]:
    """Nothing if this TensorRT lacks the plugin."""
    registry = trt.get_plugin_registry()
    creator = hasattr(registry, "get_plugin_creator") and registry.get_plugin_creator(name, "1", "")
    if not creator:
        return []
    _, arrays = abi.fields_of({key: np.array(value) for key, value in attributes.items()})
    kinds = {"i": trt.PluginFieldType.INT32, "f": trt.PluginFieldType.FLOAT32}
    fields = [trt.PluginField(key, array, kinds[array.dtype.kind]) for key, array in arrays.items()]
    plugin = creator.create_plugin(name, trt.PluginFieldCollection(fields))

    builder = trt.Builder(backend.logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    types = {"float32": trt.float32, "float16": trt.float16, "int32": trt.int32}
    tensors = [
        network.add_input(f"x{i}", types[x.dtype.name], x.shape) for i, x in enumerate(inputs)
    ]
    layer = network.add_plugin_v2(tensors, plugin)
    for index in range(layer.num_outputs):
        network.mark_output(layer.get_output(index))
    layer.get_output(read).dtype = tensors[0].dtype
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    config.set_tactic_sources(1 << int(trt.TacticSource.CUBLAS) if cublas else 0)
    if inputs[0].dtype == np.float16:
        config.set_flag(trt.BuilderFlag.FP16)
    return [candidate(builder.build_serialized_network(network, config), inputs, read)]


def nvidia(case: Workload, _: Path) -> Iterator[Candidate]:
    if case.op == nodes.ATTN:
        value, shapes, locations, weights = case.inputs
        sizes, rows = shapes.prod(1, dtype=np.int32), (*weights.shape[:3], len(shapes), POINTS)
        inputs = [value, shapes, sizes.cumsum(dtype=np.int32) - sizes]
        inputs += [locations.reshape(*rows, 2).astype(value.dtype), weights.reshape(rows)]
        yield from _plugin_engine("MultiscaleDeformableAttnPlugin_TRT", inputs)
    if case.op == nodes.CONV:
        *maps, weight = case.inputs
        a, ones = case.attributes, dict.fromkeys(("stride", "dilation"), (1, 1))
        inputs = [*maps, weight.transpose(0, 3, 1, 2)]
        yield from _plugin_engine(
            "ModulatedDeformConv2d",
            inputs,
            cublas=True,
            read=0,
            padding=a["padding"][:2],
            group=a["groups"],
            deformable_group=a["offset_groups"],
            **ones,
        )


def efficient_nms(case: Workload, _: Path) -> Iterator[Candidate]:
    """It keeps every class of an anchor, so it does the same work only where one passes.

    It gets boxes and scores as it wants them, and its boxes are put into the frame untimed.
    """
    if case.op != nodes.DECODE:
        return
    spec, (table, placements) = Decode.of(case.attributes), case.inputs
    rows = table.transpose(0, 2, 1)
    boxes, scores = rows[..., :4], rows[..., 4:]
    if (scores > spec.threshold).sum(2).max() > 1:
        return

    def in_frames(peer: Candidate) -> np.ndarray:
        assert peer.read
        found = zip(peer.read(), placements)
        return np.stack([spec.in_frame(b, Placement(*at)) * b.any(1)[:, None] for b, at in found])

    for peer in _plugin_engine(
        "EfficientNMS_TRT",
        [boxes, scores],
        read=1,  # after the count
        score_threshold=spec.threshold,
        iou_threshold=spec.iou,
        max_output_boxes=spec.max_detections,
        background_class=-1,
        score_activation=0,
        box_coding=1,  # a centre and a size
    ):
        yield Candidate(peer.time, partial(in_frames, peer))


def lowered(case: Workload, folder: Path) -> Iterator[Candidate]:
    if (folder / "lowered.onnx").exists():
        engine = build_engine(folder / "lowered.onnx", progress=False)
        yield candidate(engine.read_bytes(), [x for x in case.inputs if x.dtype.kind == "f"])


PEERS = {"NVIDIA plugin": nvidia, "GridSample": lowered, "EfficientNMS": efficient_nms}
