import os
from pathlib import Path

import pytest

from tests.data import REPOSITORY
from trt_deform.building import precision
from trt_deform.operators import nodes

MODELS = Path(os.environ.get("TRT_DEFORM_TEST_MODELS", REPOSITORY / "build/models"))


@pytest.fixture(scope="session")
def exported():
    """A function from a model's name to its ONNX file, which another machine may have written."""

    def find(name):
        path = MODELS / f"{name}.onnx"
        if not path.exists():
            pytest.skip(f"needs {path}: run `make models` on a machine with PyTorch")
        return path

    return find


@pytest.fixture
def fp16_plugins(monkeypatch):
    """Makes an FP16 build's plugins FP16. On small tensors the builder finds FP32 as fast."""
    pin = precision.pin_fp32

    def pin_both(trt, network, graph):
        names = {node.name for node in graph.nodes if node.op in nodes.DEFORMABLE}
        for layer in map(network.get_layer, range(network.num_layers)):
            if layer.name in names and not layer.name.startswith(nodes.FP32_PREFIX):
                layer.set_output_type(0, trt.float16)
        return pin(trt, network, graph) + len(names)

    monkeypatch.setattr(precision, "pin_fp32", pin_both)
