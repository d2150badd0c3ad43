"""What earlier releases wrote still works."""

import json

import numpy as np
import onnx
import pytest

from trt_deform import build_engine
from trt_deform.formats import detector, engine_file, examples
from trt_deform.formats.frames import inputs_for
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
    if not (config := detector.read(tmp_path / "m.onnx")):
        return assert_stored_outputs(path, lambda inputs: run_model(model, inputs))

    def compute(inputs):
        found = run_model(model, inputs_for(inputs["frame"], config))
        return {**found, "count": found["count"][0]}

    assert_stored_outputs(path, compute)


@each("warp*.onnx")
def test_a_released_warp_builds_without_a_gpu(path, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    if toolchain.import_tensorrt().__name__ != "tensorrt_rtx":
        pytest.skip("only TensorRT-RTX builds without a GPU")
    plan, _ = engine_file.read(build_engine(path, tmp_path / "m.engine", progress=False))
    assert nodes.CONV.encode() in plan


@each("*.engine.json")
def test_a_released_record_is_read_whole(path):
    record, stored = engine_file.read_record(path.with_suffix("")), json.loads(path.read_text())
    del stored["version"]
    assert json.loads(json.dumps({name: getattr(record, name) for name in stored})) == stored


@each("*.engine")
def test_a_released_engine_matches_its_record(path):
    assert engine_file.read(path) == (path.read_bytes(), engine_file.read_record(path))
