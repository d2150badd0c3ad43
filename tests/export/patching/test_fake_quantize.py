"""Models that were trained or calibrated with simulated INT8."""

import copy

import onnx
import pytest
import torch
import torchvision
from torch import nn
from torch.ao import quantization as ao

from tests.export.parity import TARGET, assert_computes
from tests.graph.quantized import pairs
from trt_deform import ExportError
from trt_deform_export import export

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Block(nn.Module):
    """Quantizers before each layer's input and weights, as NVIDIA's tools put them."""

    def __init__(self, for_input, for_weights):
        super().__init__()
        self.conv, self.offset = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 18, 3, padding=1)
        self.deform = torchvision.ops.DeformConv2d(16, 8, 3, padding=1)
        self.input, self.weights, self.filters = for_input(), for_weights(), for_weights()

    def forward(self, x):
        x = self.conv._conv_forward(self.input(x), self.weights(self.conv.weight), self.conv.bias)
        filters = self.filters(self.deform.weight)
        return torchvision.ops.deform_conv2d(x, self.offset(x), filters, padding=1)


def observed(kind, least=-128, **options):
    signed = {"quant_min": least, "quant_max": 127, "dtype": torch.qint8}
    whole = {"qscheme": torch.per_tensor_symmetric, **signed, **options}
    each = {"qscheme": torch.per_channel_symmetric, **signed}
    model = Block(
        kind.with_args(observer=ao.MovingAverageMinMaxObserver, **whole),
        kind.with_args(observer=ao.MovingAveragePerChannelMinMaxObserver, **each),
    )
    model(torch.randn(8, 3, 16, 16))
    return model.eval()


@pytest.mark.parametrize(
    ("kind", "least", "exporter"),
    [
        (ao.FakeQuantize, -128, "tracing"),
        (ao.FusedMovingAvgObsFakeQuantize, -127, "tracing"),
        (ao.FusedMovingAvgObsFakeQuantize, -128, "dynamo"),
    ],
)
def test_torchs_fake_quantizers_export_with_their_observers_on(path, kind, least, exporter):
    model = observed(kind, least)
    before = copy.deepcopy(model.state_dict())
    options = {"exporter": exporter, "dynamic_axes": {"x": [0]}}
    report = export(model, torch.rand(2, 3, 16, 16), path, TARGET[exporter], **options)
    assert report.warnings == []
    assert all(torch.equal(x, model.state_dict()[name]) for name, x in before.items())
    ((scales),) = pairs(onnx.load(path)).values()
    assert scales[0] == pytest.approx(model.input.scale.item()) and scales[1].shape == (16,)
    model.apply(ao.disable_observer)
    assert_computes(path, model, torch.rand(3, 3, 16, 16), tolerance=2e-2)


def test_torchs_default_unsigned_activations_are_refused_with_a_remedy(path):
    affine = {"qscheme": torch.per_tensor_affine, "dtype": torch.quint8}
    model = observed(ao.FakeQuantize, quant_min=0, quant_max=255, **affine)
    model.input.zero_point.fill_(100)
    with pytest.raises(ExportError, match="symmetrically"):
        export(model, torch.rand(1, 3, 16, 16), path, exporter="tracing")


class TensorQuantizer(nn.Module):
    """The attributes of ModelOpt's, whose own way to ONNX needs a context that it sets."""

    _if_quant, _disabled, num_bits, unsigned, pre_quant_scale = True, False, 8, False, None

    def __init__(self, amax):
        super().__init__()
        self.register_buffer("amax", amax)

    def forward(self, x):
        assert not torch.onnx.is_in_onnx_export()
        x = x if self.pre_quant_scale is None else x * self.pre_quant_scale
        step = self.amax / 127
        return x if self._disabled else (x / step).round().clamp(-128, 127) * step


def test_nvidias_quantizers_export(path):
    ranges = iter([torch.linspace(0.1, 0.3, 16).view(-1, 1, 1, 1), torch.tensor(1.0)])
    model = Block(lambda: TensorQuantizer(torch.tensor(3.0)), lambda: TensorQuantizer(next(ranges)))
    model.input.pre_quant_scale, model.filters._disabled = torch.rand(3, 1, 1), True
    assert export(model, torch.randn(1, 3, 16, 16), path).warnings == []
    assert [list(each) for each in pairs(onnx.load(path)).values()] == [[0, 1]]
    assert_computes(path, model, torch.randn(1, 3, 16, 16), tolerance=2e-3)
    model.weights.num_bits = (4, 3)
    with pytest.raises(ExportError, match=r"quantizer weights .* not signed INT8"):
        export(model, torch.randn(1, 3, 16, 16), path, exporter="tracing")
