"""What earlier releases wrote and offered still works."""

import argparse
import importlib
import inspect
import json
from functools import reduce

import numpy as np
import onnx
import pytest

from trt_deform import build_engine
from trt_deform.cli import arguments
from trt_deform.formats import engine_file, examples
from trt_deform.library import native
from trt_deform.operators import nodes
from trt_deform.system import toolchain
from trt_deform_export import lower, rewrite
from trt_deform_export.graph.ir.storage import load_model
from trt_deform_export.graph.pipeline import run_model

from ..released import each
from .build import error, ops, run


def assert_stored_outputs(path, compute):
    """Against the arrays themselves, so that a reader that lost an example would fail."""
    with np.load(f"{path}.examples.npz") as archive:
        stored = [archive[key] for key in archive.files if "outputs" in key]
    cases = examples.load(path).cases
    assert sum(len(case.outputs) for case in cases) == len(stored) > 0
    for case in cases:
        for name, actual in compute(case.inputs).items():
            assert error(actual, case.outputs[name]) < (5e-3 if "fp16" in path.name else 1e-5)


@each("*.onnx")
def test_a_released_model_gives_its_stored_outputs(path):
    model = load_model(path)
    assert_stored_outputs(path, lambda inputs: run_model(model, inputs))


@each("*.onnx")
def test_a_released_model_is_lowered(path, tmp_path):
    lower(path, tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    assert not {node.domain for node in model.graph.node} - {""}
    names = [output.name for output in model.graph.output]
    assert_stored_outputs(path, lambda inputs: dict(zip(names, run(model, inputs))))
    assert len(examples.load(tmp_path / "m.onnx").cases) == len(examples.load(path).cases)


@each("*.onnx")
def test_a_released_model_is_rewritten(path, tmp_path):
    rewrite(path, tmp_path / "m.onnx", target="jetpack5")
    model = load_model(tmp_path / "m.onnx")
    before, after = ops(onnx.load(path)), ops(model)
    assert all(after[op] == before[op] for op in nodes.DEFORMABLE)
    assert_stored_outputs(path, lambda inputs: run_model(model, inputs))


@each("warp*.onnx")
def test_a_released_warp_builds_without_a_gpu(path, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    if toolchain.import_tensorrt().__name__ != "tensorrt_rtx":
        pytest.skip("only TensorRT-RTX builds without a GPU")
    plan, _ = engine_file.read(build_engine(path, tmp_path / "m.engine", progress=False))
    assert nodes.CONV.encode() in plan


@each("*.engine")
def test_a_released_engine_and_its_record_are_read_whole(path):
    plan, record = engine_file.read(path)
    stored = json.loads(path.with_suffix(".engine.json").read_text())
    del stored["version"]
    assert plan == path.read_bytes()
    assert json.loads(json.dumps({name: getattr(record, name) for name in stored})) == stored


@each("interface.json")
def test_every_name_keeps_its_parameters(path):
    pytest.importorskip("torch")
    for name, old in json.loads(path.read_text())["python"].items():
        module, _, attributes = name.partition(":")
        found = reduce(getattr, attributes.split("."), importlib.import_module(module))
        if not old:
            continue
        new = [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(found).parameters.values()
        ]
        assert [p for p in old if p not in new] == [], name
        positional = [p for p in old if "POSITIONAL" in p[1]]
        assert new[: len(positional)] == positional, name
        assert all(p[1] == "KEYWORD_ONLY" and p[2] for p in new if p not in old), name


@each("interface.json")
def test_every_command_keeps_its_flags(path):
    (commands,) = [
        a for a in arguments._parser()._actions if isinstance(a, argparse._SubParsersAction)
    ]
    for command, flags in json.loads(path.read_text())["commands"].items():
        assert set(flags) <= set(commands.choices[command]._option_string_actions), command


@each("interface.json")
def test_the_library_keeps_its_functions(path):
    library = native.load_library(tensorrt=False)
    assert [f for f in json.loads(path.read_text())["c"] if not hasattr(library.dll, f)] == []
