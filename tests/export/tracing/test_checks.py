"""What export records of a model's rows, and what `verify` then accepts from any host."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torchvision.ops import nms

from tests.export.parity import Calls
from trt_deform import ExportError, InputError, VerificationError, verify
from trt_deform.cli import main
from trt_deform.formats import examples
from trt_deform_export import export, graph, rewrite
from trt_deform_export.graph.pipeline import run_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def best(x, k, axis=1):
    """The k rows with the highest first column."""
    index = x[..., :1].topk(k, axis)[1]
    return x.gather(axis, index.expand(*index.shape[:-1], x.shape[-1]))


def kept_by_nms(x):
    return x[nms(torch.cat([x[:, 1:3], x[:, 1:3] + 0.1], 1), x[:, 0], 0.3)]


def with_quality(x, k=3):
    """Adds a statistic of each row's own highest values, as D-FINE and GFLv2 do to their scores."""
    return x + x.topk(k)[0].mean(-1, keepdim=True)


#: The function, its input's shape, the axis of its rows, and the axes of its lists.
RANKED = {
    "no batch": (lambda x: best(x, 40, 0), (200, 5), 0, []),
    "columns first": (lambda x: best(x, 40).transpose(1, 2), (2, 200, 5), 2, [0]),
    "for each class": (lambda x: best(x, 40, 2), (2, 3, 200, 5), 2, [0, 1]),
    "as many rows as columns": (lambda x: best(x, 40).transpose(1, 2), (2, 200, 40), 2, [0]),
    "sort": (lambda x: best(x, 40), (2, 40, 5), 1, [0]),
    "twice": (lambda x: best(best(x, 100).flip(2), 40), (2, 200, 5), 1, [0]),
    "levels": (lambda x: torch.cat([best(p, 20) for p in x.chunk(2, 1)], 1), (2, 200, 5), 1, [0]),
    "nms": (kept_by_nms, (60, 5), 0, []),
    "threshold": (lambda x: x[x[:, 0] > 0.5], (80, 5), 0, []),
    "a top-k in each row": (lambda x: with_quality(best(x, 40)), (2, 200, 5), 1, [0]),
    "of all its columns": (lambda x: with_quality(best(x, 40), 5), (2, 200, 5), 1, [0]),
    "two in each row": (lambda x: with_quality(with_quality(best(x, 40))), (2, 200, 5), 1, [0]),
    "between two": (lambda x: best(with_quality(best(x, 100)), 40), (2, 200, 5), 1, [0]),
    "after two": (lambda x: with_quality(best(best(x, 100).flip(2), 40)), (2, 200, 5), 1, [0]),
    "after an nms": (lambda x: with_quality(kept_by_nms(x)), (60, 5), 0, []),
    "each row's best": (lambda x: best(best(x, 40).view(2, 40, 6, 5), 3, 2), (2, 200, 30), 1, [0]),
    "as many classes as rows": (
        lambda x: best(x, 40).transpose(1, 2).topk(20)[0],
        (2, 200, 40),
        2,
        [0, 1],
    ),
}


@pytest.mark.parametrize("kind", RANKED)
def test_rows_are_matched_on_the_axis_that_is_ordered(kind, path):
    function, shape, axis, lists = RANKED[kind]
    x = torch.rand(shape)
    export(Calls(function), x, path, output_names=["y"], exporter="tracing")
    (order,) = examples.load(path).cases[0].orders
    assert (order.axes, order.lists) == ({"y": [axis]}, {"y": lists})
    y = function(x).numpy()
    swapped = y.take(np.r_[1, 0, 2 : y.shape[axis]], axis)
    assert verify(path, outputs={"y": swapped}).passed
    np.moveaxis(swapped, axis, 0)[:8] *= 0.5
    with pytest.raises(VerificationError, match="FAILED y"):
        verify(path, outputs={"y": swapped})


def test_a_statistic_of_as_many_values_as_columns_does_not_let_them_swap(path):
    x = torch.rand(2, 50, 4)
    model = Calls(lambda x: with_quality(x, 4))
    export(model, x, path, output_names=["y"], exporter="tracing")
    y = model(x).numpy()
    assert verify(path, outputs={"y": y}).passed
    with pytest.raises(VerificationError, match="FAILED y"):
        verify(path, outputs={"y": y[..., [0, 1, 3, 2]]})


@pytest.mark.parametrize(("count", "tied", "edge"), [(100, 0, 0), (400, 0, 5), (400, 340, 40)])
def test_the_edge_is_where_the_scores_tie(count, tied, edge, path):
    x = torch.rand(1, count, 3)
    x[0, :, 0] = 0.9 ** torch.arange(count).clamp(max=count - tied)
    export(Calls(lambda x: best(x, 100)), x, path)
    assert examples.load(path).cases[0].orders[0].edge == [edge]


class Tied(nn.Module):
    """Its scores differ by less than FP16 resolves."""

    def forward(self, x):
        return x[0, (4 + 1e-3 * x[0, :, 0]).topk(20)[1]].sum(0, keepdim=True)


def stock(model, x, path):
    torch.onnx.export(model, (x,), path, dynamo=False, opset_version=17, input_names=["x"])


def test_ties_under_fp16_are_a_warning(path):
    x = torch.rand(1, 500, 4)
    assert any("tied scores" in text for text in export(Tied(), x, path, fp16=True).warnings)
    stock(Tied(), x, path)
    report = rewrite(path, path, fp16=True, inputs={"x": x.numpy()})
    assert "tied scores" in report.warnings[0]
    assert np.array_equal(examples.load(path).cases[0].inputs["x"], x)


@pytest.mark.parametrize("fp16", [False, True])
def test_a_rewrite_that_differs_fails_despite_a_top_k(fp16, path, monkeypatch):
    def faulty(*arguments):
        model, *rest = original(*arguments)
        next(node for node in model.graph.node if node.op_type == "Sin").op_type = "Cos"
        return (model, *rest)

    original = graph.commands.rewrite_model
    monkeypatch.setattr(graph.commands, "rewrite_model", faulty)
    stock(Calls(lambda x: best(x, 40).sin()), torch.rand(1, 200, 5), path)
    with pytest.raises(ExportError, match="differs from the original on example 1"):
        rewrite(path, path.with_name("new.onnx"), fp16=fp16)
    assert list(path.parent.iterdir()) == [path]


def test_rewrite_saves_every_example(path):
    stock(nn.Linear(4, 4), torch.rand(2, 4), path)
    inputs = [{"x": np.full((2, 4), value, np.float32)} for value in range(5)]
    rewrite(path, path, inputs=inputs)
    assert [case.inputs["x"][0, 0] for case in examples.load(path).cases] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("fp16", [False, True])
def test_what_export_accepts_verify_does(fp16, path):
    """In FP32, the sum of many terms that cancel is further from PyTorch's than 1e-4."""
    x = torch.randn(8, 4096)
    model = nn.Linear(4096, 8) if fp16 else Calls(lambda x: (x + 30).sum(1) - 30 * 4096)
    error = max(export(model, x, path, fp16=fp16, input_names=["x"]).errors.values())
    assert error > 1e-4
    assert verify(path, outputs=run_model(onnx.load(path), {"x": x.numpy()})).passed


def test_outputs_come_as_each_host_saves_them(path, tmp_path, capsys):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    export(model, x, path, output_names=["y"])
    for scale, status in ((1, 0), (1.01, 1)):
        y = scale * model(x).detach().numpy()
        np.savez(tmp_path / "named.npz", y=y)
        np.savez(tmp_path / "unnamed.npz", y)
        np.save(tmp_path / "flat.npy", y.ravel())
        entry = {"name": "y", "dimensions": "2x3", "values": y.ravel().tolist()}
        (tmp_path / "trtexec.json").write_text(json.dumps([entry]))
        for name in ("named.npz", "unnamed.npz", "flat.npy", "trtexec.json"):
            assert main(["verify", str(path), "--outputs", str(tmp_path / name)]) == status
    assert "FAILED y: error 1.00e-02 at image" in capsys.readouterr().err
    with pytest.raises(VerificationError, match=r"y is missing; those given are \['z'\]"):
        verify(path, outputs={"z": y})
    with pytest.raises(InputError, match="by name"):
        verify(path, outputs=y)
    (tmp_path / "trtexec.json").write_text('[{"name": "y", "values": [ nan')
    with pytest.raises(InputError, match="exportOutput"):
        verify(path, outputs=tmp_path / "trtexec.json")
