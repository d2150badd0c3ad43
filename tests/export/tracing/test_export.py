import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
import torch
import torchvision
from torch import nn

from tests.export import research
from tests.export.parity import Calls, assert_computes, assert_exports, operators
from trt_deform.errors import ExportError, InputError
from trt_deform.formats import examples
from trt_deform.operators import nodes
from trt_deform_export import export, register
from trt_deform_export.functional import deform_conv
from trt_deform_export.patching import registry, swap

BATCH = {"x": {0: "batch"}}


class Net(nn.Module):
    def __init__(self, after=lambda x: x):
        super().__init__()
        self.offset = nn.Conv2d(4, 18, 3, padding=1)
        self.conv = torchvision.ops.DeformConv2d(4, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4)
        self.after = after

    def forward(self, x):
        return self.after(self.norm(self.conv(x, self.offset(x))))


@pytest.fixture
def x():
    return torch.randn(1, 4, 6, 8)


@pytest.fixture(autouse=True)
def no_lasting_registrations(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", {})


def test_report_and_examples(path, x, capsys):
    model = Net().eval()
    export(model, x, path, dynamic_axes={**BATCH, "output": {0: "batch"}})
    printed = capsys.readouterr().out
    for text in ("deform_conv2d", "conv (DeformConv2d)", "1 TrtDeformConv", "x:2x4x6x8"):
        assert text in printed
    saved = examples.load(path)
    assert (saved.target, saved.cases[0].orders) == ("jetpack5", [])
    first, second = saved.cases
    np.testing.assert_array_equal(first.inputs["x"], x)
    assert not np.array_equal(*second.inputs["x"])
    for case in saved.cases:
        expected = model(torch.from_numpy(case.inputs["x"])).detach()
        np.testing.assert_array_equal(case.outputs["output"], expected)
        assert len(case.layers) == 1


@pytest.mark.parametrize("target", ["jetpack4", "jetpack5", "jetpack6", "jetpack7"])
def test_each_target_gets_its_opset(path, x, target):
    export(Net(), x, path, target)
    opsets = {entry.domain: entry.version for entry in onnx.load(path).opset_import}
    assert opsets[nodes.DOMAIN] == 1
    assert opsets[""] in {"jetpack4": [13], "jetpack5": [16, 17]}.get(target, range(18, 24))


def test_dynamos_even_splits_reach_an_old_target(path, x):
    model = Net(lambda y: torch.mul(*y.chunk(2, 1))).eval()
    export(model, x, path, "jetpack4", exporter="dynamo")
    assert "Split" in operators(path) and onnx.load(path).opset_import[0].version == 13
    assert_computes(path, model, x.flip(3))


def swappable_state(model):
    function = torchvision.ops.deform_conv2d
    return (
        (function.__code__, function.__defaults__, dict(vars(function))),
        (torch.tensor, torch.ops.torchvision.deform_conv2d._op, research.dcn_v2_conv),
        (dict(vars(research._DCNv2)), set(globals()), torch.backends.mha.get_fastpath_enabled()),
        [
            (module.training, set(vars(module)), len(module._forward_hooks))
            for module in model.modules()
        ],
        [tensor.tolist() for tensor in model.state_dict().values()],
    )


@pytest.mark.parametrize("fails", [None, "running", "exporting"])
def test_everything_is_restored(path, x, fails):
    def after(y):
        model.cached = y
        if fails == "running" or (fails and torch.onnx.is_in_onnx_export()):
            raise ValueError("the model's own fault")
        return y

    model = Net(after)
    model.offset.eval()
    before = swappable_state(model)
    if fails:
        with pytest.raises(ExportError, match="the model's own fault"):
            export(model, x, path, "jetpack7")
    else:
        export(model, x, path)
    assert swappable_state(model) == before
    assert path.exists() == (not fails)


def test_a_swap_reaches_closures_but_not_other_threads():
    factor = 2

    def scale(value, extra=1, *, more=0):
        return factor * value + extra + more

    results = []
    with swap.function(scale, lambda original, *args, **kwargs: -original(*args, **kwargs)):
        thread = threading.Thread(target=lambda: results.append(scale(1)))
        thread.start()
        thread.join()
        results.append(scale(1, more=1))
    assert [*results, scale(1)] == [3, -4, 3]


def test_a_baked_in_size_is_refused_and_the_old_file_kept(path, x):
    export(Net(), x, path)
    old = path.read_bytes()
    model = Net(lambda y: y if y.shape[0] == 1 else -y)
    options = {"dynamic_axes": BATCH, "second_inputs": torch.cat([x, x]), "exporter": "tracing"}
    with pytest.raises(ExportError, match=r"(?s)x:2x4x6x8.*differs.*py:\d+.*out of dynamic_axes"):
        export(model, x, path, "jetpack7", **options)
    assert path.read_bytes() == old


def test_dynamo_is_used_where_tracing_fails(path, x):
    model = Net(lambda y: torch.special.expm1(y)).eval()
    assert export(model, x, path, "jetpack6", dynamic_axes=BATCH).exporter == "dynamo"
    assert_computes(path, model, torch.randn(3, 4, 6, 8))


def test_a_model_that_needs_a_newer_target_is_told_which(path, x):
    model = Net(
        lambda y: nn.functional.grid_sample(y, y[:, :2].permute(0, 2, 3, 1), align_corners=True)
    )
    with pytest.raises(ExportError, match=r"(?is)grid_?sampl.*target='jetpack5'"):
        export(model, x, path, "jetpack4", exporter="tracing")


def test_an_op_that_tensorrt_lacks_is_named(path, x):
    with pytest.raises(ExportError, match="Det"):
        export(Net(lambda y: torch.linalg.det(y[..., :6])), x, path, exporter="tracing")


def test_float64_is_narrowed(path, x):
    export(Net(lambda y: (y.double() * y.double().sin()).float()), x, path)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    assert all(v.type.tensor_type.elem_type != onnx.TensorProto.DOUBLE for v in graph.value_info)


def test_a_half_model_is_copied_not_converted(path, x):
    model = nn.DataParallel(Net().half())
    export(model, x.half(), path)
    assert model.module.conv.weight.dtype == torch.half
    assert examples.load(path).cases[0].inputs["x"].dtype == np.float32


def test_nested_arguments_and_results(path, x):
    class Nested(Net):
        def forward(self, maps, scale, unused=None, *, shift):
            y = super().forward(maps[0] + maps[1])
            return {"sum": y * scale + shift, "parts": (y.relu(), None, -y)}

    inputs = {"maps": [x, x.numpy() * 2], "scale": 3, "shift": torch.ones(1), "unused": x + 1}
    export(Nested(), inputs, path)
    case = examples.load(path).cases[0]
    assert list(case.inputs) == ["maps_0", "maps_1", "shift"]
    assert list(case.outputs) == ["sum", "parts_0", "parts_2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "jetpack3"}, "jetpack4, jetpack5"),
        ({"exporter": "other"}, "tracing or dynamo"),
        ({"input_names": ["a", "b"]}, "1 input tensors"),
        ({"output_names": ["a", "b"]}, "1 output tensors"),
        ({"output_names": ["x"]}, "both named"),
        ({"dynamic_axes": {"y": [0]}}, r"the inputs are \['x'\]"),
        ({"dynamic_axes": {"x": [4]}}, "x has 4 axes"),
        ({"dynamic_axes": {"x": {2: "side", 3: "side"}}}, "sizes 6 and 8"),
    ],
)
def test_bad_arguments(path, x, options, message):
    with pytest.raises(InputError, match=message):
        export(Net(), x, path, **options)


def test_bad_models_and_examples(path, x):
    with pytest.raises(InputError, match="got OrderedDict"):
        export(Net().state_dict(), x, path)
    with pytest.raises(InputError, match="no tensor"):
        export(Net(), (), path)
    with pytest.raises(ExportError, match=r"\[1, 3, 6, 8\]. In offset \(Conv2d\)"):
        export(Net(), x[:, :3], path)
    with pytest.raises(ExportError, match="dynamic axes cannot be checked"):
        export(Net(), x, path, dynamic_axes={"x": [1]})


class OwnDeformConv(nn.Module):
    """A 1×1 deformable convolution, by grid_sample."""

    def __init__(self):
        super().__init__()
        self.offset, self.conv = nn.Conv2d(4, 2, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        dy, dx = self.offset(x).unbind(1)
        grid = torch.stack([(torch.arange(8) + dx) / 7, (torch.arange(6)[:, None] + dy) / 5], -1)
        return self.conv(nn.functional.grid_sample(x, 2 * grid - 1, align_corners=True))


def test_an_unknown_layer_is_refused_until_it_is_registered(path, x):
    model = nn.Sequential(OwnDeformConv())
    with pytest.raises(ExportError, match=r"(?s)In 0 \(OwnDeformConv\).*register"):
        export(model, x, path)

    register(OwnDeformConv, lambda self, x: deform_conv(x, self.offset(x), self.conv.weight))
    with pytest.raises(ExportError, match="OwnDeformConv does not compute"):
        export(model, x, path)

    register(OwnDeformConv, lambda self, x: deform_conv(x, self.offset(x), *self.conv.parameters()))
    assert_exports(model, x, path, nodes.CONV, 1)
    assert_computes(path, model, torch.randn(3, 4, 6, 8))

    register(OwnDeformConv, None)
    export(model, x, path)
    assert "GridSample" in operators(path)


class OwnFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, offset, weight):
        research.missing_extension()


def own_function(x, offset, weight):
    research.missing_extension()


@pytest.mark.parametrize("exporter", ["tracing", "dynamo"])
def test_registered_functions_need_not_run(path, x, exporter):
    register(OwnFunction, deform_conv)
    register(own_function, deform_conv, check=False)
    weight = torch.randn(4, 4, 1, 1)
    model = Calls(lambda x, o: own_function(OwnFunction.apply(x, o, weight), o, weight))
    assert_exports(model, (x, torch.randn(1, 2, 6, 8)), path, nodes.CONV, 2, exporter)


def test_a_foreign_node_is_refused_by_name(path, x):
    class Foreign(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        symbolic = staticmethod(lambda graph, x: graph.op("theirs::Pooling", x))

    with pytest.raises(ExportError, match="theirs::Pooling"):
        export(Net(Foreign.apply), x, path, exporter="tracing")


def test_only_callables_can_be_registered():
    with pytest.raises(InputError, match="Cannot register"):
        register(OwnDeformConv(), deform_conv)


def test_lower_and_rewrite_do_not_import_torch():
    code = "from trt_deform_export import lower, rewrite; import sys; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
