"""A model that was exported for only some sizes is built for, and called with, no others."""

import json

import numpy as np
import pytest

from tests.device import fake_tensorrt, onnx_writer
from tests.device.models import MODELS, conv_inputs, convolve, relative_error
from trt_deform import Engine, EngineError, InputError, build_engine
from trt_deform.formats import engine_file, examples, shapes, size_rules
from trt_deform.formats.size_rules import Rule

STORED = '{"version": 1, "inputs": {"x": {"0": {"multiple_of": 2, "least": 0, "most": 6}}}}'
RULES = {"x": {0: Rule(2, most=6)}}


@pytest.fixture
def onnx(tmp_path):
    path = MODELS["conv"].write(tmp_path / "conv.onnx")
    path.write_bytes(path.read_bytes() + onnx_writer.metadata(size_rules.KEY, STORED))
    return path


def assert_takes_only_even_batches(path):
    with Engine(path) as engine:
        for batch in (2, 3, 4, 3):
            inputs = conv_inputs(batch)
            assert engine.inputs["x"].fits(inputs["x"].shape) == (batch != 3)
            if batch == 3:
                with pytest.raises(InputError, match=r"(?s)3x8x5x6.*a multiple of 2.*4x8x5x6"):
                    engine(inputs)
            else:
                assert relative_error(engine(inputs)["y"], convolve(**inputs)) < 1e-5


def test_a_stored_file_is_read(onnx):
    assert size_rules.read(onnx) == RULES == size_rules.parse(size_rules.to_json(RULES), onnx)


@pytest.mark.parametrize(
    "spoilt", [("1,", "2,"), (": 2", ": 0"), (": 2", ": 2.5"), ('"0"', '"-1"'), ("}}}}", "")]
)
def test_rules_that_cannot_be_read_are_not_ignored(spoilt):
    with pytest.raises(InputError, match=r"rules for input sizes in m\.onnx"):
        size_rules.parse(STORED.replace(*spoilt), "m.onnx")


@pytest.mark.parametrize("batches", [(1, 2, 4), (2, 3, 4), (2, 4, 8)])
def test_given_shapes_must_obey(onnx, batches):
    given = {"x": [(batch, 8) for batch in batches]}
    with pytest.raises(InputError, match="axis 0 is a multiple of 2 and at most 6"):
        shapes.profile(onnx, {"x": (-1, 8)}, given, RULES)


def test_default_shapes_obey(onnx):
    cases = [examples.Case({"x": np.zeros((n, 8))}, {"y": np.zeros(1)}) for n in (3, 1, 9)]
    examples.save(onnx, examples.Examples(cases))
    assert shapes.profile(onnx, {"x": (-1, 8)}, {}, RULES) == {"x": ((2, 8), (4, 8), (6, 8))}


def test_an_engine_obeys_its_side_file(fake_engine):
    path = fake_engine("conv")
    side = engine_file.record_path(path)
    side.write_text(json.dumps({**json.loads(side.read_text()), "size_rules": json.loads(STORED)}))
    assert_takes_only_even_batches(path)


def test_an_engine_obeys_without_its_side_file(fake_engine, monkeypatch):
    engine_file.record_path(path := fake_engine("conv")).unlink()
    monkeypatch.setattr(fake_tensorrt.Engine, "name", size_rules.network_name(RULES))
    assert_takes_only_even_batches(path)


def test_rules_too_long_for_a_name_need_the_side_file(tmp_path):
    rules = {f"input_{n}": RULES["x"] for n in range(100)}
    name = size_rules.network_name(rules)
    assert size_rules.of_engine(name, size_rules.to_dict(rules), tmp_path) == rules
    with pytest.raises(EngineError, match="side file that lists them is gone"):
        size_rules.of_engine(name, None, tmp_path)


@pytest.mark.gpu
def test_a_real_engine_carries_its_rules(onnx):
    with pytest.raises(InputError, match="cannot be 1x8x5x6"):
        build_engine(onnx, shapes=MODELS["conv"].shapes, progress=False)
    given = {name: [usual, usual, most] for name, (_, usual, most) in MODELS["conv"].shapes.items()}
    path = build_engine(onnx, shapes=given, block_size="default", progress=False)
    assert engine_file.read_record(path).size_rules == json.loads(STORED)
    engine_file.record_path(path).unlink()
    assert_takes_only_even_batches(path)
