"""Offloading weights changes no byte of what is saved."""

import copy

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from trt_deform_export.graph.ir import offload, storage


def heavy_model():
    rng = np.random.default_rng(0)
    arrays = {"a": rng.random((200, 200), np.float32), "small": np.ones(3, np.float32)}
    arrays.update(half=arrays["a"].astype("f2"), twin=arrays["a"], whole=np.arange(1 << 14))
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    tensors[0].data_location, tensors[2].doc_string = onnx.TensorProto.DEFAULT, "of a tensor"
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [200, 200])
    add = helper.make_node("Add", ["a", "twin"], ["y"])
    body = helper.make_graph([add], "g", [], [y], tensors, "of the graph")
    model = helper.make_model(body, doc_string="of the model")
    helper.set_model_props(model, {"key": "value"})
    return model, arrays


@pytest.mark.parametrize("external", [False, True])
def test_a_model_with_offloaded_weights_is_saved_as_the_same_bytes(tmp_path, external):
    model, arrays = heavy_model()
    folders = tmp_path / "whole", tmp_path / "light"
    storage.save_model(model, folders[0] / "m.onnx", external)
    with offload.enabled():
        light = offload.move_out(copy.deepcopy(model))
        tensors = light.graph.initializer
        assert [t.name for t in tensors if offload.is_offloaded(t)] == ["a", "half", "twin"]
        for tensor in tensors:
            np.testing.assert_array_equal(offload.array(tensor), arrays[tensor.name], strict=True)
        storage.save_model(light, folders[1] / "m.onnx", external)
    wanted, got = ({file.name: file.read_bytes() for file in each.iterdir()} for each in folders)
    assert got == wanted
    assert len(got) == 1 + external


def test_nothing_is_offloaded_outside_the_block_and_no_file_is_left(tmp_path, monkeypatch):
    model, _ = heavy_model()
    onnx.save(model, tmp_path / "m.onnx")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with offload.enabled():
        assert storage.load_model(tmp_path / "m.onnx") != model
    assert storage.load_model(tmp_path / "m.onnx") == model
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]
