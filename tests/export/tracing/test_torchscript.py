"""Models that hold TorchScript."""

import io
from typing import List

import pytest
import torch
from torch import nn
from torchvision.ops import DeformConv2d

from tests.export.parity import Calls, assert_computes, operators
from trt_deform.errors import ExportError
from trt_deform.operators import nodes
from trt_deform_export import export

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
SIZES = {"x": {0: "batch", 2: "height", 3: "width"}}


def block():
    layers = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True))
    layers(torch.randn(2, 4, 5, 5) + 1)
    return layers.eval()


def loaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def pyramid():
    class Pyramid(torch.jit.ScriptModule):
        """With lists and loops, as YOLACT's FPN has."""

        __constants__ = ("mode",)

        def __init__(self):
            super().__init__()
            self.mode, self.lateral = "nearest", nn.ModuleList([block(), block()])

        @torch.jit.script_method
        def forward(self, x):
            return self.merged([x, x[:, :, ::2, ::2]])[0]

        @torch.jit.script_method
        def merged(self, maps: List[torch.Tensor]):
            out, last, level = [x for x in maps], maps[-1], len(maps)  # noqa: C416
            for layer in self.lateral:
                level -= 1
                size = maps[level].shape[2:]
                last = layer(maps[level]) + nn.functional.interpolate(last, size, mode=self.mode)
                out[level] = last
            return out

    return Pyramid()


class Branch(nn.Module):
    def forward(self, x, gain: float = 2.0):
        return x * gain if bool(x.mean() > 0) else x - 1


class Deformable(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset, self.conv = nn.Conv2d(4, 2, 1), DeformConv2d(4, 4, 1)

    def forward(self, x):
        return self.conv(x, self.offset(x))


def traced(module):
    return torch.jit.trace(module, torch.randn(1, 4, 6, 6))


KINDS = {
    "scripted": lambda: torch.jit.script(block()),
    "subclass": pyramid,
    "traced": lambda: traced(block()),
    "loaded": lambda: loaded(torch.jit.script(block())),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(block())),
    "traced in scripted": lambda: torch.jit.script(nn.Sequential(traced(block()), nn.Tanh())),
    "branch": lambda: torch.jit.script(Branch()),
}


def check(path, model, **options):
    options = {"input_names": ["x"], "dynamic_axes": SIZES, **options}
    export(model, torch.randn(1, 4, 6, 6), path, **options)
    for shift in (-3, 3):
        shape = (2, 4, 7, 10) if options["dynamic_axes"] else (1, 4, 6, 6)
        assert_computes(path, model, torch.randn(shape) + shift)
    return operators(path)


@pytest.mark.parametrize("kind", KINDS)
def test_beside_a_deformable_layer(path, kind):
    script = KINDS[kind]()
    model = nn.Sequential(Deformable(), script)
    assert check(path, model, exporter="tracing").count(nodes.CONV) == 1
    assert model[1] is script


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "exporter", "target"),
    [
        *((kind, "tracing", "jetpack4") for kind in KINDS),
        ("scripted", "dynamo", "jetpack7"),
        ("subclass", "dynamo", "jetpack5"),
    ],
)
def test_as_the_whole_model(path, kind, exporter, target):
    check(path, KINDS[kind](), exporter=exporter, target=target, dynamic_axes=None)


@pytest.mark.slow
def test_dynamo_needs_the_python(path):
    with pytest.raises(ExportError, match=r"(?s)compiled TorchScript.*tracing exporter"):
        check(path, KINDS["loaded"](), exporter="dynamo", target="jetpack7", dynamic_axes=None)


def test_it_is_exported_for_inference_and_keeps_its_mode(path):
    model = nn.Sequential(torch.jit.script(block().train()), loaded(torch.jit.script(block())))
    export(model.train(), torch.randn(2, 4, 6, 6), path)
    assert all(module.training for module in model.modules())
    assert_computes(path, model.eval(), torch.randn(2, 4, 6, 6))


def test_a_deformable_call_is_replaced_if_its_python_is_known(path):
    script = torch.jit.script(Deformable())
    assert check(path, script).count(nodes.CONV) == 1
    with pytest.raises(ExportError, match=r"(?s)deformable layer.*before torch\.jit"):
        check(path, nn.Sequential(loaded(script)))


class Differs(nn.Module):
    def forward(self, x):
        return x + 1 if torch.jit.is_scripting() else x - 1


def test_the_reference_is_the_torchscript(path):
    check(path, torch.jit.script(Differs()))


def doubled(x):
    return 2 * x


@pytest.mark.parametrize("make", [lambda: traced(nn.Tanh()), lambda: torch.jit.script(doubled)])
def test_a_branch_on_its_result_is_seen(path, make):
    script = make()
    model = Calls(lambda x: x if script(x).max() < 1e3 else -x)
    if isinstance(script, nn.Module):
        model = nn.Sequential(script, Calls(lambda x: x if x.max() < 1e3 else -x))
    with pytest.raises(ExportError, match="would be wrong for some inputs"):
        export(model, torch.randn(1, 4, 6, 6), path, exporter="tracing")
