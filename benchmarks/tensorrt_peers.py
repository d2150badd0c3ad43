"""Peers that are TensorRT engines: its own plugins, and the node lowered to GridSample."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Iterator, Sequence

import numpy as np

from trt_deform import build_engine
from trt_deform.library import backend
from trt_deform.operators import nodes

from .gpu import ExactBuffer, new_stream, time_graph
from .peer import Candidate
from .workloads import POINTS, Workload

if TYPE_CHECKING:
    from tensorrt import IHostMemory

trt = backend.tensorrt()
trt.init_libnvinfer_plugins(backend.logger(), "")


def candidate(plan: bytes | IHostMemory, inputs: Sequence[np.ndarray]) -> Candidate:
    """`inputs` are in the engine's order."""
    engine = trt.Runtime(backend.logger()).deserialize_cuda_engine(plan)
    context, stream = engine.create_execution_context(), new_stream()
    *names, result = map(engine.get_tensor_name, range(engine.num_io_tensors))
    shape, dtype = tuple(engine.get_tensor_shape(result)), inputs[0].dtype
    buffers = [*map(ExactBuffer.of, inputs), ExactBuffer(int(np.prod(shape)) * dtype.itemsize)]
    for name, buffer in zip([*names, result], buffers):
        context.set_tensor_address(name, buffer.address)

    def time() -> float:
        return time_graph(lambda: context.execute_async_v3(stream), stream, buffers[-1].poison)

    return Candidate(time, lambda: buffers[-1].read(shape, dtype))


def _plugin_engine(
    name: str, inputs: Sequence[np.ndarray], cublas: bool = False, **attributes: int | Sequence[int]
) -> list[Candidate]:
    """Nothing if this TensorRT lacks the plugin."""
    registry = trt.get_plugin_registry()
    creator = hasattr(registry, "get_plugin_creator") and registry.get_plugin_creator(name, "1", "")
    if not creator:
        return []
    arrays = {key: np.array(value, np.int32, ndmin=1) for key, value in attributes.items()}
    fields = [trt.PluginField(k, array, trt.PluginFieldType.INT32) for k, array in arrays.items()]
    plugin = creator.create_plugin(name, trt.PluginFieldCollection(fields))

    builder = trt.Builder(backend.logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    types = {"float32": trt.float32, "float16": trt.float16, "int32": trt.int32}
    tensors = [
        network.add_input(f"x{i}", types[x.dtype.name], x.shape) for i, x in enumerate(inputs)
    ]
    output = network.add_plugin_v2(tensors, plugin).get_output(0)
    network.mark_output(output)
    output.dtype = tensors[0].dtype
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    config.set_tactic_sources(1 << int(trt.TacticSource.CUBLAS) if cublas else 0)
    if inputs[0].dtype == np.float16:
        config.set_flag(trt.BuilderFlag.FP16)
    return [candidate(builder.build_serialized_network(network, config), inputs)]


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
            padding=a["padding"][:2],
            group=a["groups"],
            deformable_group=a["offset_groups"],
            **ones,
        )


def lowered(case: Workload, folder: Path) -> Iterator[Candidate]:
    if (folder / "lowered.onnx").exists():
        engine = build_engine(folder / "lowered.onnx", progress=False)
        yield candidate(engine.read_bytes(), [x for x in case.inputs if x.dtype.kind == "f"])


PEERS = {"NVIDIA plugin": nvidia, "GridSample": lowered}
