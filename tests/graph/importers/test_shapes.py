"""The shapes at which `rewrite` tries a file, and its warnings."""

import numpy as np
import pytest

from tests.graph import foreign
from tests.graph.build import Net, ops
from trt_deform import Error
from trt_deform.formats import examples, shapes
from trt_deform.operators import nodes

SIDES = {0: "n", 2: "h", 3: "w"}


def sampler(freeze=lambda net, x: x):
    """Attention over an image of any size, but for what `freeze` does to it."""
    net = Net()
    x = freeze(net, net.input("x", net.random(1, 2, 8, 8), SIDES))
    grid = net.input("grid", net.random(1, 5, 3, 2), {0: "n"})
    samples = net.GridSample(x, grid)
    weights = net.input("weights", net.random(1, 1, 5, 3), {0: "n"})
    return net.model(net.ReduceSum(net.Mul(samples, weights), [3], keepdims=0))


def default_profile(tmp_path):
    return shapes.span(tmp_path / "m.onnx", "x", np.shape)


@pytest.mark.parametrize(
    ("freeze", "smallest", "largest"),
    [
        (lambda net, x: x, (1, 2, 192, 192), (3, 2, 256, 256)),
        (lambda net, x: net.Slice(x, [0], [1], [0]), (1, 2, 192, 192), (1, 2, 256, 256)),
        (lambda net, x: net.view(x, 1, 2, net.size(x, 2), -1), (1, 2, 192, 192), (1, 2, 256, 256)),
        (lambda net, x: net.Reshape(x, [0, 2, 224, 224]), (1, 2, 224, 224), (2, 2, 224, 224)),
        (lambda net, x: net.Add(x, net.random(64, 64)), (1, 2, 64, 64), (2, 2, 64, 64)),
        (lambda net, x: net.Reshape(x, [6, 2, 0, 0]), (6, 2, 192, 256), (6, 2, 192, 256)),
    ],
)
def test_shapes_that_work_are_found(rewritten, tmp_path, freeze, smallest, largest):
    result, _ = rewritten(sampler(freeze), strict=True)
    assert ops(result)[nodes.ATTN] == 1
    assert default_profile(tmp_path)[::2] == (smallest, largest)


@pytest.mark.parametrize("given", ["x:2x2x12x20", {"x": (2, 2, 12, 20)}, {"x": "2x2x12x20"}])
def test_a_file_that_works_at_one_size_needs_shapes(rewritten, tmp_path, given):
    model = sampler(lambda net, x: net.Reshape(x, [0, 2, 12, 20]))
    result, _ = rewritten(model, shapes=given, strict=True)
    assert ops(result)[nodes.ATTN] == 1
    assert default_profile(tmp_path) == ((1, 2, 12, 20), (2, 2, 12, 20), (2, 2, 12, 20))


def test_a_file_that_no_guess_fits_asks_for_shapes(rewritten):
    with pytest.raises(Error, match=r"(?s)no inputs that fit.*--shapes"):
        rewritten(sampler(lambda net, x: net.Reshape(x, [0, 2, 12, 20])))


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ("x:1x2x12x21", "cannot compute with x as 1x2x12x21"),
        ("x:1x3x12x20", "does not fit"),
        ("x:0x2x12x20", "zero"),
        ("image:1x2x12x20", "no input 'image'"),
        ("1x2x12x20", "name is missing"),
        ([1, 2, 12, 20], "must be text"),
    ],
)
def test_wrong_shapes_are_refused(rewritten, tmp_path, given, fault):
    with pytest.raises(Error, match=fault):
        rewritten(sampler(lambda net, x: net.Reshape(x, [0, 2, 12, 20])), shapes=given)
    assert not (tmp_path / "m.onnx").exists()


def test_examples_of_a_larger_batch_get_one_frame_too(rewritten, tmp_path):
    model, feeds, expected = foreign.foreign_model("DCNv2")
    rewritten(model, inputs=feeds)
    batch, frame = examples.load(tmp_path / "m.onnx").cases
    assert np.allclose(batch.outputs["y"], expected, atol=1e-4)
    assert np.allclose(frame.outputs["y"], expected[:1], atol=1e-4)


def test_converting_nothing_is_a_warning_and_strictly_an_error(rewritten, tmp_path, capsys):
    net = Net()
    model = net.model(net.Relu(net.input("x", net.random(1, 4))))
    with pytest.raises(Error, match="Nothing was converted"):
        rewritten(model, strict=True)
    assert [path.name for path in tmp_path.iterdir()] == ["theirs.onnx"]
    (warning,) = rewritten(model)[1].warnings
    assert f"Warning: {warning}" in capsys.readouterr().out
    assert not rewritten(rewritten(sampler())[0], strict=True)[1].changed
