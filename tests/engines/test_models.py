"""Whole models in real engines, against the outputs that PyTorch gave at export."""

import re
import subprocess
import sys

import pytest

from benchmarks.detectors import bccd, decoding
from tests.data import BCCD
from trt_deform import Engine, build_engine
from trt_deform.formats import examples

from .layer_types import assert_plugins_ran_in_fp16

pytestmark = pytest.mark.gpu

NAMES = [
    "rt_detr",
    "d_fine",
    "mask2former",
    "deformable_detr_sizes",
    "deformable_detr",
    "aliked",
    "demo",
    "dcnv3",
    "dcnv4",
    "channels_first",
    "rewritten_conv",
    "rewritten_aggregate",
    "rewritten_attn",
    "rewritten_mmdeploy_old",
    "dyhead",
]
WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, onnx=None); "
    "from trt_deform.cli import main; sys.exit(main(sys.argv[1:]))"
)


def verify_in_a_new_process(onnx, engine):
    command = [sys.executable, "-c", WITHOUT_TORCH, "verify", str(onnx), str(engine)]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return result.returncode, result.stdout


def build(onnx, engine, fp16, **options):
    cache = onnx.with_name("models.timing")  # the models have many layers in common
    return build_engine(onnx, engine, fp16=fp16, timing_cache=cache, progress=False, **options)


def verified_error(onnx, engine, fp16):
    status, report = verify_in_a_new_process(onnx, engine)
    assert status == 0, report
    assert "skipped" not in report
    assert f"Tolerance: {2e-2 if fp16 else 1e-4:g}" in report
    if fp16:
        assert_plugins_ran_in_fp16(engine)
    return max(map(float, re.findall(r"error (\S+)", report)))


@pytest.mark.parametrize("fp16", [True, False], ids=["fp16", "fp32"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.usefixtures("fp16_plugins")
def test_engine_passes_verify(exported, name, fp16, tmp_path, record_property):
    onnx = exported(name)
    shapes = {next(iter(case.inputs.values())).shape for case in examples.load(onnx).cases}
    assert len({shape[0] for shape in shapes}) > 1
    assert len({shape[1:] for shape in shapes}) > 1 or not name.endswith("sizes")

    error = verified_error(onnx, build(onnx, tmp_path / "m.engine", fp16), fp16)
    record_property(f"worst error of {name}, {fp16=}", error)


@pytest.mark.parametrize(
    "name", ["roi_nms", "restated", "rewritten_bevformer_nodes", "gather_attention"]
)
def test_replaced_operators_pass_verify(exported, name, tmp_path, record_property):
    onnx = exported(name)
    error = verified_error(onnx, build(onnx, tmp_path / "m.engine", False), False)
    record_property(f"worst error of {name}", error)


@pytest.mark.parametrize("fp16", [True, False], ids=["fp16", "fp32"])
@pytest.mark.parametrize("name", decoding.DECODERS)
def test_a_trained_detector_keeps_its_accuracy(exported, name, fp16, tmp_path, record_property):
    onnx = exported(f"{name}_raw")
    if not BCCD.exists():
        pytest.skip(f"needs the labels in {BCCD}")
    path = build(onnx, tmp_path / "m.engine", fp16)
    record_property(f"worst error of {name}, {fp16=}", verified_error(onnx, path, fp16))
    cases = examples.load(onnx).cases
    with Engine(path) as engine:
        sides = [case.outputs for case in cases], [engine(case.inputs) for case in cases]
    (wanted, ap50), (found, _) = (
        bccd.average_precision(BCCD / "val.json", list(map(decoding.DECODERS[name], outputs)))
        for outputs in sides
    )
    assert ap50 >= 0.75 and abs(found - wanted) <= (0.005 if fp16 else 0.001)


def test_verify_fails_on_the_engine_of_another_model(exported, tmp_path):
    """The two networks take and give the same shapes."""
    engine = build(exported("dcnv3"), tmp_path / "other.engine", fp16=False)
    status, report = verify_in_a_new_process(exported("dcnv4"), engine)
    assert status != 0
    assert re.search(r"FAILED \S+: error \d", report)
    assert "Traceback" not in report
