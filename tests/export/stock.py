"""What a user has without this project: `torch.onnx.export`, with its constants folded."""

import io
import warnings
from contextlib import ExitStack
from unittest import mock

import onnx
import onnx_graphsurgeon as gs
import torch
from torch import nn
from transformers.models.deformable_detr import modeling_deformable_detr as deformable_detr

from . import research

OPSET = 17
#: A larger constant, such as a position table for each image, is left for TensorRT to compute.
_MOST_FOLDED_BYTES = 1 << 20
_ATTENTION = deformable_detr.MultiScaleDeformableAttention
_sampled_attention = _ATTENTION.forward


class Outputs(nn.Module):
    """A model's outputs of these names, in their order."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        result = self.model(*inputs)
        if isinstance(result, dict):
            return tuple(result[name] for name in self.names)
        return result if isinstance(result, tuple) else (result,)


def _sampled_dcnv4(x, packed, *options):
    """DCNv4 has no ONNX form, so this is it through grid_sample, as DCNv3's fallback is."""
    groups, channels, scale = options[8:11]
    assert options[:8] == (3, 3, 1, 1, 1, 1, 1, 1) and not options[-1]
    batch, height, width, _ = map(int, x.shape)
    packed = packed[..., : 27 * groups].reshape(batch, -1, groups, 27).transpose(1, 2)
    offsets, weights = packed.flatten(0, 1).split([18, 9], -1)
    taps = torch.cartesian_prod(*[torch.arange(-1.0, 2)] * 2)
    cells = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)[:, None]
    step = 2 / torch.tensor([width, height])
    start = torch.tensor(((cells + 0.5 + scale * taps) * step - 1).tolist())
    grid = start + offsets.reshape(batch * groups, -1, 9, 2) * (scale * step)
    maps = x.permute(0, 3, 1, 2).reshape(batch * groups, channels, height, width)
    summed = (nn.functional.grid_sample(maps, grid, align_corners=False) * weights[:, None]).sum(-1)
    return summed.reshape(batch, -1, height, width).permute(0, 2, 3, 1)


class _NvidiaAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, shapes, starts, locations, weights, _):
        sampled = _sampled_attention(
            None, value, None, shapes.tolist(), None, locations, weights, 0
        )
        return sampled.unflatten(2, value.shape[2:])

    @staticmethod
    def symbolic(graph, *arguments):
        *inputs, sizes = arguments
        node = graph.op("trt::MultiscaleDeformableAttnPlugin_TRT", *inputs)
        return node.setType(inputs[0].type().with_dtype(torch.float32).with_sizes(sizes))


def _nvidia_attention(_, value, __, levels, ___, locations, weights, ____):
    shapes = torch.tensor([list(map(int, level)) for level in levels], dtype=torch.int32)
    sizes = [int(height) * int(width) for height, width in levels]
    starts = torch.tensor([sum(sizes[:at]) for at in range(len(sizes))], dtype=torch.int32)
    result = [int(size) for size in (*weights.shape[:2], *value.shape[2:])]
    return _NvidiaAttention.apply(value, shapes, starts, locations, weights, result).flatten(2)


def takes_nvidias_plugin(model):
    return any(isinstance(module, _ATTENTION) for module in model.modules())


def write(model, inputs, outputs, path, opset=OPSET, nvidia=False):
    """`inputs` are tensors by name, and `outputs` names. `nvidia` uses its attention plugin."""
    written = io.BytesIO()
    with ExitStack() as stack, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stack.enter_context(mock.patch.object(research.DCNv4Function, "apply", _sampled_dcnv4))
        if nvidia:
            stack.enter_context(mock.patch.object(_ATTENTION, "forward", _nvidia_attention))
        torch.onnx.export(
            Outputs(model, outputs).eval(),
            tuple(inputs.values()),
            written,
            input_names=list(inputs),
            output_names=outputs,
            opset_version=opset,
            dynamo=False,
        )
    onnx.save(_folded(onnx.load_from_string(written.getvalue())), path)


def _folded(model):
    """Until no more folds, as Polygraphy does. Doubles become floats, as in TensorRT's parser."""
    count = None
    while count != (count := len(model.graph.node)):
        graph = gs.import_onnx(onnx.shape_inference.infer_shapes(model, data_prop=True))
        graph.fold_constants(size_threshold=_MOST_FOLDED_BYTES).cleanup()
        model = gs.export_onnx(graph, ir_version=8)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.DOUBLE:
            values = onnx.numpy_helper.to_array(tensor).astype("f4")
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    for node in model.graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.DOUBLE:
            node.attribute[0].i = onnx.TensorProto.FLOAT
    del model.graph.value_info[:]
    return model
