"""rewrite on what torch's own exporters write for transformers' attention layers."""

import onnx
import onnxruntime
import pytest

from tests.graph.build import attributes, error, ops
from trt_deform.operators import nodes
from trt_deform_export import rewrite
from trt_deform_export.graph.pipeline import run_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")
LEVELS = [(6, 8), (3, 4)]


class Layer(torch.nn.Module):
    def __init__(self):
        from transformers.models.deformable_detr import modeling_deformable_detr as module

        super().__init__()
        config = transformers.DeformableDetrConfig(d_model=32, num_feature_levels=2)
        self.attention = module.DeformableDetrMultiscaleDeformableAttention(config, 4, 3)

    def forward(self, queries, memory, anchors):
        return self.attention(
            queries,
            encoder_hidden_states=memory,
            reference_points=anchors,
            spatial_shapes=torch.tensor(LEVELS),
            spatial_shapes_list=LEVELS,
        )[0]


def inputs(batch, width):
    shapes = {"queries": (5, 32), "memory": (60, 32), "anchors": (5, 2, width)}
    return {name: torch.rand(batch, *shape) for name, shape in shapes.items()}


def simplify(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(path.read_bytes(), options)


@pytest.mark.parametrize(
    ("dynamo", "kind", "width"),
    [
        (False, "dynamic", 2),
        (False, "simplified", 4),
        (False, "fp16", 2),
        (True, "dynamic", 4),
        (True, "fp16", 2),
    ],
)
def test_a_stock_export_becomes_one_fused_node(tmp_path, dynamo, kind, width):
    torch.manual_seed(0)
    layer, example, path = Layer().eval(), inputs(2, width), tmp_path / "stock.onnx"
    check = inputs(3 if kind == "dynamic" else 2, width)
    expected = layer(**check).detach().numpy()
    dtype = torch.float16 if kind == "fp16" else torch.float32
    options = {} if dynamo else {"opset_version": 16}
    if kind == "dynamic":
        options["dynamic_shapes" if dynamo else "dynamic_axes"] = {n: {0: "batch"} for n in example}
    arguments = tuple(tensor.to(dtype) for tensor in example.values())
    names = {"input_names": list(example), "output_names": ["y"]}
    torch.onnx.export(layer.to(dtype), arguments, path, dynamo=dynamo, **names, **options)
    if kind == "simplified":
        simplify(path)

    report = rewrite(path, tmp_path / "m.onnx")
    result = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(result, full_check=True)
    assert report.target == "jetpack5" and not report.left
    found = attributes(result, nodes.ATTN)
    assert (found["softmax"], found["reference_mode"]) == (1, width // 2)
    assert not {"GridSample", "Transpose", "Softmax"} & set(ops(result))
    actual = run_model(result, {name: x.numpy() for name, x in check.items()})["y"]
    assert error(actual, expected) < (5e-3 if kind == "fp16" else 1e-5)
