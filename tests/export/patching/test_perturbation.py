"""Copies of known functions that differ from them only where the example does not go."""

import pytest
import torch
from torch import nn
from torchvision import ops

from tests.export.parity import Calls, assert_computes
from trt_deform.errors import ExportError
from trt_deform.operators import nodes
from trt_deform_export import export

pytestmark = pytest.mark.usefixtures("quiet")


def attention(padding):
    def ms_deform_attn_core_pytorch(
        value, value_spatial_shapes, sampling_locations, attention_weights
    ):
        maps = value[:, :, 0].transpose(1, 2).unflatten(2, value_spatial_shapes[0])
        grid = 2 * sampling_locations[:, :, 0, 0] - 1
        samples = nn.functional.grid_sample(maps, grid, padding_mode=padding, align_corners=False)
        return (samples * attention_weights[:, None, :, 0, 0]).sum(3).transpose(1, 2)

    return ms_deform_attn_core_pytorch


def test_attention_that_repeats_the_border_is_refused(path, monkeypatch):
    def exported(padding):
        core = attention(padding)
        monkeypatch.setitem(globals(), core.__name__, core)
        return export(Calls(lambda value, *rest: core(value, [(4, 5)], *rest)), inputs, path)

    inside = 0.3 + 0.4 * torch.rand(1, 6, 1, 1, 2, 2)
    inputs = torch.randn(1, 20, 1, 4), inside, torch.rand(1, 6, 1, 1, 2)
    with pytest.raises(ExportError, match=r"does not compute what .* at larger values"):
        exported("border")
    assert not path.exists()
    assert exported("zeros").nodes == {nodes.ATTN: 1}


def test_a_convolution_that_limits_its_offsets_keeps_the_limit(path, monkeypatch):
    def deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask, limit=6.0):
        offset = offset.clamp(-limit, limit)
        return ops.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)

    monkeypatch.setitem(globals(), "deform_conv2d", deform_conv2d)
    x, offset, weight = torch.randn(1, 2, 16, 16), torch.rand(1, 2, 16, 16), torch.randn(3, 2, 1, 1)
    model = Calls(lambda x, offset: deform_conv2d(x, offset, weight, None, 1, 0, 1, None))
    assert export(model, (x, offset), path).nodes == {nodes.CONV: 1}
    assert_computes(path, model, x, 12 * offset)
