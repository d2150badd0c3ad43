"""rewrite on attention that samples with gathers, held against PyTorch on other inputs."""

import onnx
import pytest

from tests.graph.build import attributes, error, ops
from trt_deform.operators import nodes
from trt_deform_export import rewrite
from trt_deform_export.graph.pipeline import run_model

torch = pytest.importorskip("torch")
samplers = pytest.importorskip("tests.graph.importers.samplers")
pytestmark = pytest.mark.filterwarnings("ignore")

BATCH = {name: {0: "batch"} for name in ("fine", "coarse", "queries", "boxes")}
ALL = {
    **{name: {0: "batch", 2: f"{name}_h", 3: f"{name}_w"} for name in ("fine", "coarse")},
    **{name: {0: "batch", 1: "queries"} for name in ("queries", "boxes")},
}


def rewritten(folder, core, opset, axes=None, sizes=((6, 9), (3, 4)), **options):
    """With no `opset`, through dynamo."""
    torch.manual_seed(0)
    layer = samplers.Attention(samplers.CORES[core]).eval()
    example, path = samplers.attention_inputs(sizes=sizes), folder / "theirs.onnx"
    how = {"opset_version": opset, "dynamic_axes": axes} if opset else {"dynamic_shapes": axes}
    names = {"input_names": list(example), "output_names": ["y"]}
    torch.onnx.export(layer, tuple(example.values()), path, dynamo=not opset, **names, **how)
    report = rewrite(path, folder / "m.onnx", inputs=arrays(example), **options)
    return layer, onnx.load(folder / "m.onnx"), report


def arrays(tensors):
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def difference(layer, model, inputs):
    return error(run_model(model, arrays(inputs))["y"], layer(**inputs).detach().numpy())


@pytest.mark.parametrize(
    ("core", "opset", "axes", "discrete"),
    [
        ("padded", 11, None, 0),
        ("masked", 13, ALL, 0),
        ("indexed", 12, BATCH, 0),
        ("indexed", None, None, 0),
        ("at once", 16, BATCH, 0),
        ("summed by level", 13, None, 0),
        ("discrete", 11, BATCH, 1),
        ("discrete, one limit", None, BATCH, 2),
    ],
)
def test_it_becomes_one_fused_node(tmp_path, core, opset, axes, discrete):
    target = "jetpack4" if opset and opset < 16 else "jetpack5"
    layer, result, report = rewritten(tmp_path, core, opset, axes, target=target)
    onnx.checker.check_model(result, full_check=True)
    assert len(report.changed) == 1 and not report.left and not report.warnings
    found = attributes(result, nodes.ATTN)
    assert (found["points"], found["discrete"]) == ([2, 3], discrete)
    assert (found["softmax"], found["reference_mode"]) == (1, 2)
    # The one transpose is the model's own, from maps to pixels.
    assert ops(result)["Transpose"] == 1 and not {"Floor", "GatherElements"} & set(ops(result))
    other = (3, 11, ((7, 5), (1, 2))) if axes is ALL else (3,) if axes else ()
    assert difference(layer, result, samplers.attention_inputs(*other)) < 1e-5


@pytest.mark.parametrize(
    ("core", "reason"),
    [("align_corners", "align_corners"), ("border", "outside the"), ("one border", "outside the")],
)
def test_another_sampler_is_left_with_its_reason(tmp_path, core, reason):
    layer, result, report = rewritten(tmp_path, core, 13)
    assert not report.changed and len(report.left) == 1 and reason in report.left[0]
    assert difference(layer, result, samplers.attention_inputs()) < 1e-5
