"""A file with onnxruntime's default quantization gets advice, and following it gives an engine."""

import re
import shlex

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from PIL import Image

from tests.graph.quantized import pairs
from trt_deform import BuildError, Error, build_engine
from trt_deform.cli import main
from trt_deform.formats import onnx_file, qdq
from trt_deform_export import quantize, rewrite

from .test_normalize_qdq import Reader, residual_block

TYPES = [quantization.QuantType.QInt8, quantization.QuantType.QUInt8]


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = residual_block(tmp_path / "float.onnx")

    def make(kind, **options):
        path = tmp_path / "theirs.onnx"
        quantization.quantize_static(source, path, Reader(), activation_type=kind, **options)
        return path

    return make


def build(path):
    pytest.importorskip("tensorrt_rtx")
    return build_engine(path, block_size="default", progress=False)


@pytest.mark.parametrize("kind", TYPES)
def test_every_command_says_what_to_do(theirs, kind):
    path = theirs(kind)
    with pytest.raises(Error, match="Quantize the file in floating point"):
        quantize(path, "q.onnx", "images")
    with pytest.raises(Error) as refusal:
        rewrite(path, "m.onnx")
    assert refusal.value.remedy == qdq.ADVICE and "--target" not in qdq.ADVICE
    with pytest.raises(BuildError) as refusal:
        build(path)
    assert refusal.value.remedy == qdq.ADVICE


def test_a_parser_that_names_no_node_is_understood_by_the_zero_points_type(theirs):
    signed, unsigned = (onnx_file.read(theirs(kind)) for kind in TYPES)
    assert qdq.are_refused(unsigned, [""])
    assert qdq.are_refused(signed, ["QuantizeLinear"])


@pytest.mark.parametrize("kind", TYPES)
def test_the_advice_to_quantize_symmetrically_works(theirs, kind):
    assert '`extra_options={"ActivationSymmetric": True}`' in qdq.ADVICE
    assert rewrite(theirs(kind, extra_options={"ActivationSymmetric": True}), "m.onnx").target
    assert pairs(onnx.load("m.onnx")) and build("m.onnx").exists()


def test_the_advice_to_use_quantize_works(theirs, tmp_path):
    (tmp_path / "images").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save("images/a.png")
    words = shlex.split(re.search("`trt-deform (quantize .*?)`", qdq.ADVICE)[1])
    assert main([*words, "--imagenet", "--quiet"]) == 0
    assert len(pairs(onnx.load("float.int8.onnx"))) == 4 and build("float.int8.onnx").exists()
