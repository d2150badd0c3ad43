import dataclasses
import json

import numpy as np
import pytest

from tests.device import onnx_writer
from tests.device.onnx_writer import node
from trt_deform import Engine, build_engine
from trt_deform.runtime import mapping, memory


def test_only_what_is_read_once_is_mapped():
    reads = [("Reformat", "a"), ("CaskConvolution", "b"), ("Reformat", "c"), ("Reformat", "cy")]
    layers = [{"LayerType": kind, "Inputs": [{"Name": n} for n in names]} for kind, names in reads]
    assert mapping.worth_mapping(json.dumps({"Layers": layers}), "abc", "yz") == {"a", "z"}


def test_control_characters_as_tensorrt_8_6_writes_them():
    layer = '{"LayerType": "Reformat", "Inputs": [{"Name": "a"}], "Metadata": "one\x1etwo\x1f"}'
    assert mapping.worth_mapping(f'{{"Layers": [{layer}]}}', "a", "y") == {"a", "y"}


def test_without_details_inputs_are_copied():
    assert mapping.worth_mapping('{"Layers": ["conv1", "relu"]}', "a", "y") == {"y"}


@pytest.mark.gpu
def test_a_real_engine_on_a_gpu_that_shares_the_ram(tmp_path, monkeypatch):
    x = np.arange(64, dtype=np.float32).reshape(1, 1, 8, 8)
    graph = [
        node("MaxPool", ["x"], ["y"], kernel_shape=(2, 2)),
        node("Cast", ["once"], ["z"], to=10),
    ]
    outputs = {"y": ("float32", None), "z": ("float16", None)}
    (tmp_path / "m.onnx").write_bytes(onnx_writer.model(graph, {"x": x, "once": x}, outputs))
    path, gpu = build_engine(tmp_path / "m.onnx", progress=False), memory.gpu(0)
    monkeypatch.setattr(gpu, "info", dataclasses.replace(gpu.info, integrated=True))
    with Engine(path) as engine:
        assert engine.mapped == {"once", "y", "z"}
        result = engine(x=x, once=x)
    assert np.array_equal(result["y"], x[..., 1:, 1:]) and np.array_equal(result["z"], x)
