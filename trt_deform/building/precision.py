"""Which layers are FP16 or INT8, and which stay FP32.

A strongly typed network takes that from the graph; a weakly typed one from flags and pins.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Sequence

from trt_deform.errors import BuildError
from trt_deform.formats import fp16_conversion, onnx_file
from trt_deform.formats.float_types import FLOAT16, LAYERS, Node
from trt_deform.formats.onnx_file import Outline
from trt_deform.operators.frame import OUTPUT_TYPES
from trt_deform.operators.nodes import FP32_PREFIX, FRAME

if TYPE_CHECKING:
    from types import ModuleType

    from tensorrt import IBuilderConfig, ILayer, INetworkDefinition, ITensor


def is_strongly_typed(trt: ModuleType, graph: Outline, fp16: bool) -> bool:
    """TensorRT 11 and RTX always are, and 8 never. 10 is, for a graph that says what is FP16."""
    if not hasattr(trt.BuilderFlag, "FP16"):
        return True
    typed = graph.fp16 or (graph.has_fp16 and not fp16)
    return typed and hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")


def in_fp16(source: Path) -> tuple[bytes, Outline]:
    """The FP32 model in `source` as an FP16 one, for a strongly typed network."""
    data = fp16_conversion.converted(source)
    remedy = "Export with `fp16=True` (`trt-deform export --fp16`), or build without FP16."
    if len(data) > onnx_file.MAX_BYTES:
        raise BuildError(
            f"{source} is too large to be made FP16 while building: that takes {len(data):,} "
            f"bytes, and the limit is {onnx_file.MAX_BYTES:,}.",
            remedy,
        )
    graph = onnx_file.read(source, data)
    layers = [node for node in graph.nodes if node.op in LAYERS and not node.pinned]
    if layers and not graph.fp16 and not graph.int8:
        raise BuildError(
            f"{source} cannot be built in FP16: most of its layers are inside an If or a Loop, "
            "or read numbers that FP16 cannot hold.",
            "Build without FP16, or export the branch or the loop's body alone.",
        )
    return data, graph


def configure(
    trt: ModuleType, network: INetworkDefinition, config: IBuilderConfig, graph: Outline, fp16: bool
) -> None:
    """Set a weakly typed network's flags, and pin layers. `fp16` is what the user asked for."""
    if graph.int8:
        config.set_flag(trt.BuilderFlag.INT8)
        _declare_int8_images(trt, network, graph)
    # A pin on a layer between Q/DQ nodes would keep it out of INT8.
    if fp16 or graph.fp16 or (graph.int8 and graph.has_fp16):
        pinned = pin_fp32(trt, network, graph)
    elif graph.has_fp16:
        # A cast to FP16 is refused without the flag, and the flag frees every other layer too.
        # TensorRT 8.6 calls such a cast's output FP32, but refuses that pin.
        halves = {node.name for node in graph.nodes if node.result_type == FLOAT16}
        pinned = _pin(trt, [layer for layer in _layers(network) if layer.name not in halves])
    else:
        return
    config.set_flag(trt.BuilderFlag.FP16)
    if pinned:
        config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)


def _declare_int8_images(trt: ModuleType, network: INetworkDefinition, graph: Outline) -> None:
    """TensorRT 8 lets a plugin that reads no INT8 write it only if the layer says so too."""
    int8 = OUTPUT_TYPES.index("int8")
    frames = [node for node in graph.nodes if node.op == FRAME]
    images = {node.outputs[0] for node in frames if node.attributes.get("output_type") == int8}
    for layer in _layers(network) if images else ():
        if layer.get_output(0).name in images:
            layer.set_output_type(0, trt.int8)


def pin_fp32(trt: ModuleType, network: INetworkDefinition, graph: Outline) -> int:
    """Pin the layers that the pinned nodes became, and return how many there are."""
    return _pin(trt, _layers_to_pin(network, graph))


def loosen_pins(trt: ModuleType, network: INetworkDefinition, errors: Sequence[str]) -> bool:
    """Unpin one kind of layer if Myelin failed to compile a region; whether to build once more.

    TensorRT 8.6 has no implementation for some regions with a pinned reshape, and 8.5 none for some
    with a pinned constant. Neither computes anything, and the layers that do keep their pins.
    """
    if not any("implementation for node {ForeignNode" in error for error in errors):
        return False
    layers = _layers(network)
    for kind in (trt.LayerType.SHUFFLE, trt.LayerType.CONSTANT):
        pinned = [layer for layer in layers if layer.type == kind and layer.output_type_is_set(0)]
        for layer in pinned:
            layer.reset_precision()
            layer.reset_output_type(0)
        if pinned:
            return True
    return False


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


def _layers(network: INetworkDefinition) -> list[ILayer]:
    return [network.get_layer(index) for index in range(network.num_layers)]


def _inputs(layer: ILayer) -> list[ITensor]:
    tensors = (layer.get_input(index) for index in range(layer.num_inputs))
    return [tensor for tensor in tensors if tensor is not None]


def _outputs(layer: ILayer) -> list[ITensor]:
    return [layer.get_output(index) for index in range(layer.num_outputs)]


def _needs_fp32(node: Node) -> bool:
    """The exporter pins nothing inside an If or a Loop, so any arithmetic there may need it."""
    return node.pinned or (node.nested and node.op not in LAYERS)


def _layers_to_pin(network: INetworkDefinition, graph: Outline) -> list[ILayer]:
    """The pinned nodes' own layers, and the helpers that the parser puts around them.

    The parser names one layer after a node. The constants, broadcasts and casts that it adds are
    found by walking back from the node's output until the output of another node is reached.
    """
    pinned = [node for node in graph.nodes if _needs_fp32(node)]
    others = [node for node in graph.nodes if not _needs_fp32(node)]
    borders = {name for node in others if node.op != "Constant" for name in node.outputs}
    layers = _layers(network)
    producers = {t.name: index for index, layer in enumerate(layers) for t in _outputs(layer)}

    pending = [index for index, layer in enumerate(layers) if layer.name.startswith(FP32_PREFIX)]
    pending += [producers[name] for node in pinned for name in node.outputs if name in producers]
    named = {node.name for node in others if node.op != "Constant"}
    found = set()
    while pending:
        index = pending.pop()
        if index not in found and layers[index].name not in named:
            found.add(index)
            names = (tensor.name for tensor in _inputs(layers[index]))
            pending += [producers[n] for n in names if n in producers and n not in borders]
    return [layers[index] for index in sorted(found)]
