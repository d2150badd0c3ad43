"""A fault in trt-deform is called so, and one in the user's code or arguments is not."""

import numpy as np
import pytest
import torch
from torch import nn

from trt_deform import ExportError, InputError, InternalError
from trt_deform.cli import commands as cli_commands
from trt_deform.cli import main
from trt_deform_export import export, graph
from trt_deform_export.graph import commands
from trt_deform_export.tracing import conversion, observer
from trt_deform_export.tracing.baked_values import tensor_reads

X = torch.randn(2, 3)


def broken(*_):
    raise KeyError("slip")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("name", ["lower", "rewrite"])
def test_a_fault_in_a_pass_is_not_blamed_on_the_file(tmp_path, monkeypatch, name):
    export(nn.Linear(3, 2), X, tmp_path / "a.onnx")
    monkeypatch.setattr(commands, f"{name}_model", broken)
    with pytest.raises(InternalError, match="fault in trt-deform") as caught:
        getattr(graph, name)(tmp_path / "a.onnx", tmp_path / "b.onnx")
    assert isinstance(caught.value.__cause__, KeyError)
    assert "damaged" not in str(caught.value)
    assert not (tmp_path / "b.onnx").exists()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (conversion, "prepare", broken),
        (observer, "_SAMPLERS", None),
        (tensor_reads, "_SIZE_QUERIES", None),
    ],
)
def test_a_fault_in_export_is_not_blamed_on_the_model(tmp_path, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(InternalError, match="fault in trt-deform") as caught:
        export(nn.Linear(3, 2), X, tmp_path / "a.onnx", exporter="tracing")
    assert isinstance(caught.value.__cause__, (KeyError, TypeError))


@pytest.mark.parametrize(
    "function", [broken, lambda x: x[5], lambda x: x.sum(7), lambda x: x.bfloat16()]
)
def test_the_models_own_failure_stays_its_own(tmp_path, function):
    with pytest.raises(ExportError):
        export(Calling(function), X, tmp_path / "a.onnx")


@pytest.mark.parametrize(
    "wrong",
    [
        {"dynamic_axes": [0]},
        {"dynamic_axes": {"input": None}},
        {"dynamic_axes": {"input": {0: 1}}},
        {"input_names": 5},
        {"output_names": 5},
        {"example_inputs": np.array(["text"])},
    ],
)
def test_a_wrong_argument_is_the_users(tmp_path, wrong):
    with pytest.raises((InputError, ExportError)):
        export(nn.Linear(3, 2), path=tmp_path / "a.onnx", **{"example_inputs": X, **wrong})


@pytest.mark.parametrize("verbose", [False, True])
def test_a_command_shows_the_traceback_only_if_asked(monkeypatch, capsys, verbose):
    monkeypatch.setattr(cli_commands, "doctor", broken)
    monkeypatch.setattr("logging.Logger.setLevel", lambda *_: None)
    assert main(["doctor", *["--verbose"] * verbose]) == 1
    text = capsys.readouterr().err
    assert "fault in trt-deform (KeyError: 'slip')" in text
    assert "--verbose" in text
    assert ("Traceback" in text and "in broken" in text) == verbose
