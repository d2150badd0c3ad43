"""Putting a frame node before a converted network, and a decoding node after it."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trt_deform.errors import InputError
from trt_deform.formats import detector
from trt_deform.formats.detector import Description
from trt_deform.operators.frame import Layout
from trt_deform.operators.spec import InputSpec
from trt_deform_export.graph import pipeline
from trt_deform_export.graph.analysis.traversal import upstream
from trt_deform_export.graph.ir import metadata, op_families
from trt_deform_export.graph.ir.editor import Editor, made_by
from trt_deform_export.graph.ir.plugin_nodes import add_operator
from trt_deform_export.graph.ir.storage import input_slots
from trt_deform_export.graph.ir.wiring import Variable
from trt_deform_export.graph.passes.opsets import raised
from trt_deform_export.graph.precision.fp32_pins import set_pins

from . import reference
from .following import Decoding, following
from .head_inputs import head_inputs
from .heads import Head
from .peaks import decoded
from .source import MASK

ONE_IMAGE = (
    "A whole detector needs a network with one input, float images of Nx3xHxW. Leave other "
    "inputs to their defaults, or wrap the model."
)
#: Every target has it.
_OPSET = 13
_DECODING = op_families.LAYOUT | op_families.ELEMENTWISE | op_families.PICKERS


def attached(
    network: onnx.ModelProto,
    head: Head,
    config: Description,
    batch: int | None,
    target: str | None,
    fp16: bool,
) -> onnx.ModelProto:
    """The whole detector. A `batch` of None is dynamic."""
    e = Editor(raised(network, _OPSET))
    masks = [tensor for tensor in e.graph.inputs if tensor.name == MASK]
    if len(e.graph.inputs) != 1 + len(masks):
        raise InputError(
            f"The network has the inputs {', '.join(input_slots(network))}.", ONE_IMAGE
        )
    image = next(tensor for tensor in e.graph.inputs if tensor.name != MASK)
    batch_rule = None if batch else metadata.recorded_size_rules(network).get(image.name, {}).get(0)
    outputs = {tensor.name: tensor for tensor in e.graph.outputs}
    parts = [outputs[name] for name in head.outputs]
    if head.kind.startswith("yolo"):  # from 512 on, FP16 resolves only half a pixel
        points = [
            outputs[x.output] for role, x in head.extras.items() if role == detector.KEYPOINTS
        ]
        set_pins(e, upstream(e, parts + points, lambda n: n.op in _DECODING and not n.domain))
    elif head.kind == "centernet" and parts[1:]:
        set_pins(e, _last_layer(e, parts[1]))
    e.set_outputs([])
    for name, tensor in e.graph.tensors().items():
        if name in (detector.INPUT, detector.LAYOUT, *config.outputs):
            tensor.name = e.name(name)
    e.graph.inputs = inputs = _inputs(config, batch or "batch")
    e.refresh()

    with e.naming("detector"):
        pixels, placement = add_operator(e, config.preprocess, inputs).node.outputs
        e.replace(image, e.cast(pixels, image.dtype))
        for mask in masks:
            e.replace(mask, e.cast(_pixel_mask(e, placement, config.size), mask.dtype))
        e.refresh()
        decoder = reference.decoder(head, config)
        parts = head_inputs(e, head, parts)
        parts = [_as_computed(e, part, spec) for part, spec in zip(parts, decoder.inputs())]
        *results, rows = decoded(e, decoder, parts, placement)
        results += following(e, head, config, outputs, Decoding(parts, placement, rows))
    for name, result in zip(config.outputs, results):
        result.name = name
        result.shape = [batch or "batch", *e.inferred[result].dims[1:]]
    e.set_outputs(results)
    e.tidy()
    e.refresh()
    model = pipeline.finish_again(e, target, fp16)
    # The other rules were for the network's height and width, which are now fixed.
    metadata.record_size_rules(model, {each.name: {0: batch_rule} for each in inputs if batch_rule})
    model.metadata_props.add(key=detector.KEY, value=config.to_json())
    return model


def _inputs(config: Description, batch: int | str) -> list[gs.Tensor]:
    if not config.packed:
        return [Variable(detector.INPUT, np.dtype("float32"), [batch, "height", "width", 3])]
    sizes = {detector.INPUT: "words", detector.LAYOUT: len(Layout._fields)}
    return [Variable(name, np.dtype("int32"), [batch, size]) for name, size in sizes.items()]


def _last_layer(e: Editor, sizes: gs.Tensor) -> list[gs.Node]:
    """The pointwise convolution that makes box sizes, which FP16 would round, and what follows."""
    after = upstream(e, [sizes], lambda node: node.op in _DECODING and not node.domain)
    convs = [made_by(tensor, "Conv") for tensor in [sizes, *(t for n in after for t in n.inputs)]]
    shapes = [(conv, e.inferred[conv.inputs[1]].dims) for conv in convs if conv]
    narrow = [conv for conv, dims in shapes if dims[:1] in ((2,), (4,)) and dims[2:] == (1, 1)]
    return narrow + after if narrow else []


def _as_computed(e: Editor, part: gs.Tensor, spec: InputSpec) -> gs.Tensor:
    """An FP16 network's output before its last cast, if the decoding takes it so."""
    cast = made_by(part, "Cast")
    return cast.inputs[0] if cast and str(e.inferred[cast.inputs[0]].dtype) in spec.types else part


def _pixel_mask(e: Editor, placement: gs.Tensor, size: tuple[int, int]) -> gs.Tensor:
    """1 where the input has the frame."""
    earlier, insides = len(e.graph.nodes), []
    for axis, side in enumerate(size):
        start, length = (e.slice(placement, 1, at, at + 1) for at in (axis, axis + 2))
        centres = e.op("Sub", np.arange(side, dtype=np.float32)[None] + 0.5, start)
        depth = e.op("Min", centres, e.op("Sub", length, centres))
        insides.append(e.step(depth))
    set_pins(e, e.graph.nodes[earlier:])
    return e.op("Mul", e.reshape(insides[0], 0, -1, 1), e.reshape(insides[1], 0, 1, -1))
