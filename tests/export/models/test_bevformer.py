from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate

from tests.export import bevformer, rigs
from tests.export.parity import assert_computes
from tests.graph.build import error, ops, pinned_ops
from trt_deform import Error
from trt_deform.operators import nodes
from trt_deform_export import export
from trt_deform_export.graph.pipeline import run_model

pytestmark = pytest.mark.filterwarnings("ignore:Creating a tensor from a list")


def run(model, *arrays):
    feeds = {value.name: np.float32(a) for value, a in zip(model.graph.input, arrays)}
    return run_model(model, feeds)["output"]


@pytest.mark.parametrize(("layers", "fp16"), [(2, False), (1, True)])
def test_it_follows_a_moving_rig_on_its_own_state(path, layers, fp16):
    model = bevformer.PerceptionTransformer(layers)
    export(model, (*bevformer.moving_frame(0), bevformer.state()), path, fp16=fp16, strict=True)
    written = onnx.load(path)
    attention = [node for node in written.graph.node if node.op_type == nodes.ATTN]
    modes = [a.i for node in attention for a in node.attribute if a.name == "reference_mode"]
    assert modes == [1] * 2 * layers
    assert "NonZero" not in ops(written) and pinned_ops(written)["MatMul"] == 2  # rig and rotation

    theirs = bevformer.state()
    ours = theirs.numpy().copy()
    for number in range(1, 7):  # standing still, and going every way
        features, [metas] = bevformer.moving_frame(number)
        ours = run(written, features, metas["lidar2img"], metas["can_bus"], ours)
        with torch.no_grad():
            theirs = model(features, [metas], theirs)
        assert error(ours, theirs.numpy()) < (5e-3 if fp16 else 1e-5)


@pytest.mark.parametrize(("habit", "other"), [("first", "each"), ("each", "first")])
def test_a_batch_takes_the_visible_queries_that_its_model_takes(path, habit, other):
    """The example has one rig for both images, and so cannot tell the two apart."""
    model = bevformer.Encoder(habit=habit)
    features, rig, shift = bevformer.frame(0, batch=2)
    export(model, (features, rig[[0, 0]], shift, bevformer.state(2)), path, strict=True)
    inputs = *bevformer.frame(3, batch=2), bevformer.state(2)
    assert_computes(path, model, *inputs, tolerance=1e-5)
    model.encoder.spatial[0].habit = other
    with pytest.raises(AssertionError):
        assert_computes(path, model, *inputs, tolerance=1e-2)


def test_another_projection_stays_live_as_it_is_written(path):
    model = bevformer.Encoder(near=4.0)
    export(model, (*bevformer.frame(0), bevformer.state()), path, "jetpack4", strict=True)
    assert "Einsum" in ops(onnx.load(path))
    assert_computes(path, model, *bevformer.frame(2), bevformer.state(), tolerance=1e-5)


def test_another_packing_is_not_taken_for_the_known_one(path):
    model = bevformer.Encoder(habit="unknown")
    export(model, (*bevformer.frame(0), bevformer.state()), path)
    assert "NonZero" in ops(onnx.load(path))
    assert_computes(path, model, *bevformer.frame(2), bevformer.state(), tolerance=1e-5)


def test_metas_of_python_numbers_become_inputs(path):
    features, [metas] = bevformer.moving_frame(0)
    metas.update(can_bus=metas["can_bus"].tolist(), lidar2img=metas["lidar2img"].tolist())
    model, state = bevformer.PerceptionTransformer(layers=1), bevformer.state()
    export(model, (features, [metas], state), path, strict=True)
    features, [metas] = bevformer.moving_frame(3)
    with torch.no_grad():
        expected = model(features, [metas], state.clone()).numpy()
    actual = run(onnx.load(path), features, metas["lidar2img"], metas["can_bus"], state)
    assert error(actual, expected) < 1e-5


class Shifted(nn.Module):
    def forward(self, x, can_bus):
        return x + (can_bus.can_bus if isinstance(can_bus, SimpleNamespace) else can_bus)[0]


def test_a_parameter_of_python_numbers_becomes_an_input(path):
    export(Shifted(), (torch.rand(3), [1.0, 2]), path)
    assert run(onnx.load(path), np.zeros(3), [5, 0]).tolist() == [5] * 3


def test_metas_in_an_object_are_refused(path):
    with pytest.raises(Error, match=r"(?s)can_bus in a SimpleNamespace.*plain dicts"):
        export(Shifted(), (torch.rand(3), SimpleNamespace(can_bus=torch.ones(2))), path)


class Turned(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, x, angle):
        return rotate(x, float(angle), **self.options)


@pytest.mark.parametrize(
    "options", [{}, {"center": [2, 9], "interpolation": InterpolationMode.BILINEAR}]
)
def test_rotate_takes_a_live_angle(path, options):
    model, x = Turned(**options), torch.randn(2, 3, 7, 12)
    export(model, (x, torch.tensor(10.0)), path)
    for angle in (0.0, -33.0, 171.0):
        assert_computes(path, model, x, torch.tensor(angle), tolerance=1e-5)


def test_a_rotation_that_cannot_be_live_is_refused(path):
    with pytest.raises(Error, match="angle"):
        export(
            Turned(expand=True),
            (torch.randn(1, 6, 6), torch.tensor(10.0)),
            path,
            exporter="tracing",
        )


def test_other_numpy_on_the_signals_is_refused(path):
    class Scaled(nn.Module):
        def forward(self, x, metas):
            return x * x.new_tensor(np.unwrap(np.array([m["can_bus"] for m in metas])))

    with pytest.raises(Error, match="can_bus"):
        export(
            Scaled(), (torch.randn(18), [{"can_bus": rigs.can_bus(0)}]), path, exporter="tracing"
        )
    assert globals()["np"].__name__ == "numpy" and "new_tensor" not in vars(torch.Tensor)
