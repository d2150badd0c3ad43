"""A framework is one file in models/, whose hooks have the interface's names and parameters."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch
from torchvision.ops import deform_conv2d

from tests.export.parity import operators
from trt_deform import cli
from trt_deform.errors import InputError
from trt_deform.formats import examples
from trt_deform.operators import nodes
from trt_deform_export import models
from trt_deform_export.graph.ir.metadata import recorded_preprocessing
from trt_deform_export.graph.ir.storage import load_model
from trt_deform_export.loading.command_line import export_named

#: Its model is no module, and its layer calls a kernel that runs only on a GPU.
PACKAGE = """
import torch

class Warp(torch.autograd.Function):
    @staticmethod
    def forward(context, image, flow, kernel):
        raise NotImplementedError("CUDA only")

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.flow, self.mix = torch.nn.Conv2d(3, 2, 1), torch.nn.Conv2d(3, 4, 1)

    def forward(self, image):
        return Warp.apply(image, self.flow(image), self.mix.weight)

class Predictor:
    mean, std, size = [0.5] * 3, [0.25] * 3, (16, 24)

    def __init__(self, file):
        self.net = Net()
        self.net.load_state_dict(torch.load(file))
"""

FRAMEWORK = '''
"""The toy package."""

from trt_deform_export.graph.detector.source import Source
from trt_deform_export.patching.introspection import is_a


def load(spec, weights, key):
    if not spec.endswith(".toy"):
        return None
    import toy

    return toy.Predictor(spec)


def network(model, whole):
    return model.net if is_a(model, "toy", "Predictor") else None


def of_model(model, given):
    if not is_a(model, "toy", "Predictor"):
        return None
    return Source("toy", {"mean": model.mean, "std": model.std, "size": model.size})


def replacements():
    from trt_deform_export.functional import deform_conv

    yield "Warp", lambda image, flow, kernel: deform_conv(image, flow, kernel)
'''


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """The package, and an empty folder that is part of models/."""
    (tmp_path / "toy.py").write_text(PACKAGE)
    (tmp_path / "models").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path / "models")])
    yield __import__("toy")
    models._frameworks.cache_clear()
    for name in ("toy", f"{models.__name__}.toy"):
        sys.modules.pop(name, None)


def test_a_framework_is_added_in_one_file(toy, tmp_path, path):
    net, file = toy.Net(), tmp_path / "best.toy"
    torch.save(net.state_dict(), file)
    with pytest.raises(InputError, match="Cannot load"):
        export_named(str(file), path)

    (tmp_path / "models/toy.py").write_text(FRAMEWORK)
    sys.path_importer_cache.pop(str(tmp_path / "models"), None)
    models._frameworks.cache_clear()
    assert cli.main(["export", str(file), "-o", str(path)]) == 0

    assert operators(path).count(nodes.CONV) == 1
    assert list(recorded_preprocessing(load_model(path), path).std) == [0.25] * 3
    case = examples.load(path).cases[0]
    image = torch.tensor(case.inputs["image"])
    assert image.shape == (1, 3, 16, 24)
    expected = deform_conv2d(image, net.flow(image), net.mix.weight).detach()
    np.testing.assert_allclose(case.outputs["output"], expected, atol=1e-4)


def own_functions(module):
    """The parameters of each public function that it defines."""
    return {
        name: list(inspect.signature(function).parameters)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if not name.startswith("_") and function.__module__ == module.__name__
    }


def test_every_hook_is_spelt_as_the_interface_has_it():
    interface, used = own_functions(models), set()
    for framework in models._frameworks(patches=True):
        hooks = own_functions(framework)
        hooks.pop("load_mmdet", None)  # a public function of the package
        assert hooks == {name: interface.get(name) for name in hooks}, framework.__name__
        used |= hooks.keys()
    assert used == interface.keys()


def test_the_frameworks_are_found_without_importing_torch():
    code = (
        "import sys, onnx; from trt_deform_export import models\n"
        "models.of_file(onnx.ModelProto(), 'none/model.onnx', {})\n"
        "assert f'{models.__name__}.ultralytics' in sys.modules and 'torch' not in sys.modules"
    )
    folders = {"PYTHONPATH": ":".join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=folders, check=True)
