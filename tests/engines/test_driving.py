"""Sparse4D's layer and BEVFormer's encoder in real engines, with the rig as an input."""

import numpy as np
import pytest

from trt_deform import DeviceArray, Engine
from trt_deform.formats import examples

from .test_models import build, verified_error

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fp16_plugins")]


@pytest.mark.parametrize(
    ("name", "fp16"),
    [("sparse4d_layer", False), ("sparse4d_layer", True), ("sparse4d_fallback", False)],
)
def test_sparse4d_passes_verify(exported, name, fp16, tmp_path, record_property):
    onnx = exported(name)
    error = verified_error(onnx, build(onnx, tmp_path / "m.engine", fp16), fp16)
    record_property(f"worst error of {name}, {fp16=}", error)


@pytest.mark.parametrize(
    ("name", "fp16"),
    [("bevformer_encoder", False), ("bevformer_encoder", True), ("bevformer_ego_motion", False)],
)
def test_bevformer_follows_a_moving_rig_on_its_own_state(
    exported, name, fp16, tmp_path, record_property
):
    onnx = exported(name)
    path = build(onnx, tmp_path / "m.engine", fp16)
    frames = examples.load(onnx).cases
    assert len(frames) == 4
    errors = []
    with Engine(path) as engine:
        state = engine.to_device("prev_bev", frames[0].inputs["prev_bev"])
        for frame in frames:
            state = engine({**frame.inputs, "prev_bev": state}, on_device=True)["bev"]
            assert isinstance(state, DeviceArray)
            expected = frame.outputs["bev"]
            errors.append(
                float(np.linalg.norm(state.numpy() - expected) / np.linalg.norm(expected))
            )
    record_property(f"worst error of {name} on its own state, {fp16=}", max(errors))
    assert all(error < (2e-2 if fp16 else 1e-4) for error in errors), errors
    record_property(f"worst error of {name}, {fp16=}", verified_error(onnx, path, fp16))
