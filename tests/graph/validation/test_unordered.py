"""`unordered`, which older examples files have and new ones lack, keeps its meaning."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from trt_deform import VerificationError, examples, verify
from trt_deform_export import lower, quantize, rewrite

X = np.random.default_rng(0).random((1, 50, 4), np.float32)
WEIGHTS = np.eye(4, dtype=np.float32)
Y = X[:, np.argsort(-X[0, :, 0])[:20]]
SWAPPED = Y[:, np.r_[1, 0, 2:20]]


def write(path, last="Identity", **manifest):
    """A top-k of rows, with an examples file of version 1."""
    constants = {"w": WEIGHTS, "first": np.array(0), "k": np.array([20])}
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["rows"], "linear"),
        helper.make_node("Gather", ["rows", "first"], ["scores"], axis=2),
        helper.make_node("TopK", ["scores", "k"], ["values", "indices"]),
        helper.make_node("Gather", ["indices", "first"], ["best"], axis=0),
        helper.make_node("Gather", ["rows", "best"], ["kept"], axis=1),
        helper.make_node(last, ["kept"], ["y"]),
    ]
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)]
        for name, array in (("x", X), ("y", Y))
    )
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "g", *ends, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
    text = json.dumps({"version": 1, "cases": [{"inputs": ["x"], "outputs": ["y"]}], **manifest})
    arrays = {"0.inputs.0": X, "0.outputs.0": Y}
    np.savez(examples.path_for(path), manifest=np.frombuffer(text.encode(), np.uint8), **arrays)
    return path


def assert_rows_may_swap(path):
    y = examples.load(path).cases[0].outputs["y"]
    assert verify(path, outputs={"y": y[:, np.r_[1, 0, 2:20]]}).passed
    with pytest.raises(VerificationError):
        verify(path, outputs={"y": y[..., ::-1]})


def keys(path):
    with np.load(examples.path_for(path)) as stored:
        return set(json.loads(stored["manifest"].tobytes()))


def test_rows_may_swap_only_if_an_old_file_says_so(tmp_path):
    assert_rows_may_swap(path := write(tmp_path / "m.onnx", unordered=["y"]))
    assert examples.load(path).unordered == ["y"]
    with pytest.raises(VerificationError):
        verify(write(path), outputs={"y": SWAPPED})


@pytest.mark.parametrize(
    "command", [lower, rewrite, lambda old, new: quantize(old, new, [{"x": X}], linear=True)]
)
def test_an_old_file_passes_through_a_command(tmp_path, command):
    command(write(tmp_path / "old.onnx", unordered=["y"]), new := tmp_path / "new.onnx")
    assert "unordered" not in keys(new)
    assert_rows_may_swap(new)


def test_a_graph_that_only_tensorrt_runs_gets_orders_too(tmp_path):
    rewrite(write(tmp_path / "old.onnx", "Theirs_TRT"), new := tmp_path / "new.onnx")
    assert "unordered" not in keys(new)
    assert_rows_may_swap(new)


def test_a_caller_of_save_may_name_the_outputs(tmp_path):
    path = write(tmp_path / "m.onnx")
    examples.save(path, examples.Examples([examples.Case({"x": X}, {"y": Y})], ["y"], "jetpack5"))
    assert "unordered" not in keys(path)
    assert examples.load(path).target == "jetpack5"
    assert_rows_may_swap(path)
