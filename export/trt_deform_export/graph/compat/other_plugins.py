"""Nodes that TensorRT looks up as plugins, other than this project's."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterator

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import names
from trt_deform_export.graph.analysis.shape_inference.inference import is_standard
from trt_deform_export.graph.ir.dead_code import all_nodes
from trt_deform_export.graph.ir.editor import Editor

#: What libnvinfer_plugin registers, by the first target's TensorRT that has it. Read in the
#: releases 8.2, 8.5, 8.6, 10.3 and 10.13; those that 8.5 alone had are left out.
_SHIPPED = {
    (8, 2): names(
        """BatchTilePlugin_TRT BatchedNMSDynamic_TRT BatchedNMS_TRT Clip_TRT CoordConvAC
        CropAndResize CropAndResizeDynamic CustomEmbLayerNormPluginDynamic CustomFCPluginDynamic
        CustomGeluPluginDynamic CustomQKVToContextPluginDynamic CustomSkipLayerNormPluginDynamic
        DetectionLayer_TRT EfficientNMS_ONNX_TRT EfficientNMS_TRT FlattenConcat_TRT
        GenerateDetection_TRT GridAnchorRect_TRT GridAnchor_TRT GroupNormalizationPlugin
        InstanceNormalization_TRT LReLU_TRT MultilevelCropAndResize_TRT MultilevelProposeROI_TRT
        NMSDynamic_TRT NMS_TRT Normalize_TRT PriorBox_TRT Proposal ProposalDynamic ProposalLayer_TRT
        PyramidROIAlign_TRT RPROI_TRT Region_TRT Reorg_TRT ResizeNearest_TRT SpecialSlice_TRT"""
    ),
    (8, 5): names(
        """DecodeBbox3DPlugin DisentangledAttention_TRT EfficientNMS_Explicit_TF_TRT
        EfficientNMS_Implicit_TF_TRT MultiscaleDeformableAttnPlugin_TRT PillarScatterPlugin
        ROIAlign_TRT VoxelGeneratorPlugin"""
    ),
    (10, 3): names("ModulatedDeformConv2d"),
}
#: What PyTorch could not export, and ONNX's own ops for machine learning. No library has these.
_NOT_PLUGINS = ("aten", "prim", "org.pytorch.aten", "ai.onnx.ml")


def is_plugin(editor: Editor, node: gs.Node) -> bool:
    is_leftover = node.op == "ATen" or node.domain in _NOT_PLUGINS
    return not (is_leftover or editor.knows(node))


def is_shipped(node: gs.Node, version: tuple[int, ...]) -> bool:
    """By name alone: the parser ignores the domain."""
    return any(node.op in ops for first, ops in _SHIPPED.items() if first <= version)


def declare_types(editor: Editor) -> None:
    """Give plugins' outputs the types that the nodes after them imply.

    Exporters leave these out, and no workaround could then be applied to any later node.
    """
    everything = all_nodes(editor.graph)
    outputs = [t for node in everything if is_plugin(editor, node) for t in node.outputs]
    untyped = [tensor for tensor in outputs if tensor.name and tensor.dtype is None]
    if not untyped:
        return
    groups = defaultdict(list)
    for node in everything:
        for group in _alike(node, editor.opset) if is_standard(node, editor.opset) else ():
            for tensor in group:
                groups[tensor.name].append(group)
    waiting = [
        t for lists in groups.values() for t in lists[0] if editor.inferred[t].dtype is not None
    ]
    types: dict[str, np.dtype] = {tensor.name: editor.inferred.dtype(tensor) for tensor in waiting}
    while waiting:
        tensor = waiting.pop()
        for group in groups.pop(tensor.name, ()):
            fresh = [other for other in group if other.name not in types]
            types.update((other.name, types[tensor.name]) for other in fresh)
            waiting += fresh
            group.clear()
    for tensor in untyped:
        tensor.dtype = types.get(tensor.name)
    editor.refresh()


def _alike(node: gs.Node, opset: int) -> Iterator[list[gs.Tensor]]:
    """The node's tensors that ONNX demands one type of."""
    schema, found = onnx.defs.get_schema(node.op, opset), defaultdict(list)
    for tensors, formal in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        for index, tensor in enumerate(tensors if formal else ()):
            parameter = formal[min(index, len(formal) - 1)]
            if tensor.name and parameter.is_homogeneous:
                found[parameter.type_str].append(tensor)
    return iter(found.values())
