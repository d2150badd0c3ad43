"""Telling a weakly typed TensorRT which layers may be FP16 or INT8, and which must stay FP32."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trt_deform.formats.onnx_file import Outline
from trt_deform.operators.nodes import FP32_PREFIX

if TYPE_CHECKING:
    from types import ModuleType

    from tensorrt import IBuilderConfig, ILayer, INetworkDefinition, ITensor


def configure(
    trt: ModuleType, network: INetworkDefinition, config: IBuilderConfig, graph: Outline, fp16: bool
) -> None:
    """Set the precision flags, and pin layers. `fp16` is whether the user asked for it."""
    if not hasattr(trt.BuilderFlag, "FP16"):  # strongly typed: the graph's own types hold
        return
    if graph.int8:
        config.set_flag(trt.BuilderFlag.INT8)
    # A pin on a layer between Q/DQ nodes would keep it out of INT8.
    if fp16 or graph.fp16 or (graph.int8 and graph.has_fp16):
        pinned = pin_fp32(trt, network, graph)
    elif graph.has_fp16:
        # A cast to FP16 is refused without the flag, and the flag frees every other layer too.
        pinned = _pin(trt, [network.get_layer(index) for index in range(network.num_layers)])
    else:
        return
    config.set_flag(trt.BuilderFlag.FP16)
    if pinned:
        config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)


def pin_fp32(trt: ModuleType, network: INetworkDefinition, graph: Outline) -> int:
    """Pin the layers that the marked nodes became, and return how many there are."""
    return _pin(trt, _marked_layers(network, graph))


def _pin(trt: ModuleType, layers: list[ILayer]) -> int:
    # Decide first: after every change, TensorRT analyses the whole network to answer a question.
    pins = []
    for layer in layers:
        outputs = [i for i, tensor in enumerate(_outputs(layer)) if _is_float(trt, tensor)]
        if outputs:
            # A layer that turns integers into floats has no precision to choose.
            inputs = _inputs(layer)
            computes = not inputs or any(t.dtype in (trt.float32, trt.float16) for t in inputs)
            pins.append((layer, outputs, computes))
    for layer, outputs, computes in pins:
        if computes:
            layer.precision = trt.float32
        for index in outputs:
            layer.set_output_type(index, trt.float32)
    return len(pins)


def _is_float(trt: ModuleType, tensor: ITensor) -> bool:
    return tensor.dtype == trt.float32 and not tensor.is_shape_tensor


def _inputs(layer: ILayer) -> list[ITensor]:
    tensors = (layer.get_input(index) for index in range(layer.num_inputs))
    return [tensor for tensor in tensors if tensor is not None]


def _outputs(layer: ILayer) -> list[ITensor]:
    return [layer.get_output(index) for index in range(layer.num_outputs)]


def _marked_layers(network: INetworkDefinition, graph: Outline) -> list[ILayer]:
    """The marked nodes' own layers, and the helpers that the parser puts around them.

    The parser names one layer after a node. The constants, broadcasts and casts that it adds are
    found by walking back from the node's output until the output of another node is reached.
    """
    marked = [node for node in graph.nodes if node.name.startswith(FP32_PREFIX)]
    others = [node for node in graph.nodes if not node.name.startswith(FP32_PREFIX)]
    borders = {name for node in others if node.op != "Constant" for name in node.outputs}
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    producers = {t.name: index for index, layer in enumerate(layers) for t in _outputs(layer)}

    pending = [index for index, layer in enumerate(layers) if layer.name.startswith(FP32_PREFIX)]
    pending += [producers[name] for node in marked for name in node.outputs if name in producers]
    named = {node.name for node in others if node.op != "Constant"}
    found = set()
    while pending:
        index = pending.pop()
        if index not in found and layers[index].name not in named:
            found.add(index)
            names = (tensor.name for tensor in _inputs(layers[index]))
            pending += [producers[n] for n in names if n in producers and n not in borders]
    return [layers[index] for index in sorted(found)]
