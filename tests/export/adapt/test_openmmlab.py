"""The operators of mmcv, mmdetection 1.x and detectron2, and their copies."""

import numpy as np
import pytest
import torch
from torchvision.ops import deform_conv2d

from tests.export.parity import Calls, assert_computes, assert_exports
from trt_deform.errors import ExportError
from trt_deform.operators import nodes
from trt_deform_export import export, without_extensions

pytestmark = pytest.mark.usefixtures("quiet")


@pytest.fixture(scope="module")
def mmcv():
    pytest.importorskip("mmcv")
    with without_extensions():
        from mmcv import ops
    return ops


def as_read(tensor, height, width):
    rows = [np.resize(image.numpy(), (len(image), height, width)) for image in tensor]
    return torch.from_numpy(np.stack(rows))


@pytest.mark.parametrize(
    ("modulated", "stride", "exporter"),
    [(True, 1, "tracing"), (False, (2, 1), "tracing"), (True, 2, "dynamo")],
)
def test_offsets_of_a_finer_level(path, mmcv, modulated, stride, exporter):
    def inputs(batch, height, width):
        fine = (2 * height - 1, 2 * width)
        shapes = (4, height, width), (36, *fine), (18, *fine)
        return tuple(torch.randn(batch, *shape) for shape in shapes[: 2 + modulated])

    def expected(x, *larger):
        size = torch.conv2d(x, layer.weight, None, stride, 1).shape[2:]
        offset, mask, *_ = *(as_read(each, *size) for each in larger), None
        bias = layer.bias if modulated else None
        return deform_conv2d(x, offset, layer.weight, bias, stride, 1, mask=mask)

    kind = mmcv.ModulatedDeformConv2d if modulated else mmcv.DeformConv2d
    layer = kind(4, 4, 3, stride, 1, deform_groups=2)
    # The first version's layer branches on sizes, so its function is called instead.
    bare = Calls(lambda x, offset: mmcv.deform_conv2d(x, offset, weight, stride, 1, 1, 1, 2))
    model, weight = layer if modulated else bare, layer.weight.detach()
    axes = {f"in{index}": [0, 2, 3] for index in range(2 + modulated)}
    assert_exports(model, inputs(1, 5, 6), path, nodes.CONV, 1, exporter, dynamic_axes=axes)
    assert_computes(path, expected, *inputs(3, 8, 5))


def test_offsets_smaller_than_the_output_are_refused(path, mmcv):
    inputs = torch.randn(1, 4, 6, 6), torch.randn(1, 18, 3, 3), torch.randn(1, 9, 6, 6)
    with pytest.raises(ExportError, match=r"offset is \[1, 18, 3, 3\].* 6x6"):
        export(mmcv.ModulatedDeformConv2d(4, 4, 3, padding=1), inputs, path)
