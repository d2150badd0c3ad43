"""Damaged, foreign and oversized files get an error that says which; seeded damage included."""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.device import onnx_writer
from tests.device.models import MODELS, conv_inputs
from trt_deform import BuildError, Engine, EngineError, InputError, build_engine
from trt_deform.building import parsing
from trt_deform.formats import arrays, engine_file, examples, onnx_file


def damaged(data, count, seed=0):
    """Versions of `data` that are cut short, or have bytes changed, dropped or added."""
    rng = random.Random(seed)
    for _ in range(count):
        at, noise = rng.randrange(len(data)), bytes([rng.randrange(256)])
        yield rng.choice(
            [
                data[:at],
                data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
                data[:at] + data[at + rng.randint(1, 9) :],
                data[:at] + noise * rng.randint(1, 9) + data[at:],
            ]
        )


@pytest.fixture
def copy(engine_of, tmp_path):
    """An engine and its JSON file that a test may spoil."""
    path, original = tmp_path / "copy.engine", engine_of("conv")
    shutil.copy(original, path)
    shutil.copy(engine_file.record_path(original), engine_file.record_path(path))
    return path


def edit_record(path, **changes):
    record = engine_file.record_path(path)
    record.write_text(json.dumps({**json.loads(record.read_text()), **changes}))


@pytest.mark.parametrize("with_record", [True, False])
def test_an_engine_that_will_not_load_says_why(copy, tmp_path, with_record):
    plan, onnx = copy.read_bytes(), MODELS["conv"].write(tmp_path / "m.onnx").read_bytes()
    if not with_record:
        engine_file.record_path(copy).unlink()
        Engine(copy).close()
    for data, message in [
        (b"", "is empty"),
        (plan[: len(plan) // 2], "is truncated"),
        (onnx, "is an ONNX file"),
        (b"text" * len(plan), "is damaged" if with_record else "is not a TensorRT engine"),
    ]:
        copy.write_bytes(data)
        with pytest.raises(EngineError, match=message):
            Engine(copy)
    copy.unlink()
    with pytest.raises(EngineError, match="No such file"):
        Engine(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tensorrt": "TensorRT 8.2.1.8"}, "another version of TensorRT: TensorRT 8.2.1.8, and"),
        ({"gpu": "Xavier", "arch": 72}, r"another GPU: Xavier \(sm_72\), and this is .*sm_"),
        ({"version": 3}, "has version 3; this trt-deform reads versions 1 to 2"),
        ({"size": "big"}, "side file .* is damaged"),
    ],
)
def test_an_engine_from_elsewhere_says_where(copy, change, message):
    edit_record(copy, **change)
    with pytest.raises(EngineError, match=message):
        Engine(copy)


@pytest.mark.parametrize(
    ("logged", "why"),
    [
        ("Version tag does not match. Note: Current Version: 232", "another version of TensorRT"),
        ("The engine plan file is not compatible with this version of TensorRT", "another version"),
        ("The engine plan file is generated on an incompatible device", "another GPU"),
        ("Size specified in header does not match archive size", "truncated"),
        ("getPluginCreator could not find plugin Other version 1", "needs a plugin"),
    ],
)
def test_tensorrts_own_refusals_are_recognised(logged, why):
    assert why in engine_file.diagnose([logged])


def test_any_damage_to_an_engine_is_caught_before_tensorrt_sees_it(copy):
    for data in damaged(copy.read_bytes(), 100):
        copy.write_bytes(data)
        with pytest.raises(EngineError, match=r"empty|truncated|damaged|ONNX"):
            engine_file.read(copy)


def test_a_damaged_engine_record_is_refused_or_still_well_formed(fake_engine):
    path = fake_engine("conv")
    record, refused = engine_file.record_path(path), 0
    for data in damaged(record.read_bytes(), 300):
        record.write_bytes(data)
        try:
            assert isinstance(engine_file.read_record(path).size, int)
        except EngineError as error:
            refused += record.name in error.cause
    assert refused > 150


def test_a_failed_write_keeps_the_old_engine_and_record(fake_engine, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    path = fake_engine("conv")
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        build_engine(path.with_suffix(".onnx"), fp16=True)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_concurrent_writers_leave_an_engine_that_matches_its_record(tmp_path):
    path = tmp_path / "m.engine"
    facts = {"onnx": "", "tensorrt": "", "gpu": "", "block_size": "", "shapes": {}, "arch": 0}

    def write_and_read(size):
        plan = memoryview(b"ptrt" + bytes(size))
        engine_file.write(path, plan, fp16=False, tf32=False, **facts)
        plan, record = engine_file.read(path)
        return len(plan) == record.size

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(40)))
    assert len(list(tmp_path.iterdir())) == 2


def test_examples_round_trip(tmp_path):
    case = examples.Case(
        {"a/b:0": np.arange(6).reshape(2, 3), "file": np.array(True)},
        {"y": np.ones(3, np.float16)},
        {"z": np.zeros(2), "a": np.ones(2)},
    )
    assert examples.load(tmp_path / "m.onnx") is None
    examples.save(tmp_path / "m.onnx", examples.Examples([case, case], target="jetpack5"))
    loaded = examples.load(tmp_path / "m.onnx")
    assert (len(loaded.cases), loaded.target) == (2, "jetpack5")
    np.testing.assert_equal(vars(loaded.cases[1]), vars(case))
    assert list(loaded.cases[0].layers) == ["z", "a"]
    assert loaded.cases[0].outputs["y"].dtype == np.float16


def test_a_sample_visits_every_channel():
    channels = np.broadcast_to(np.arange(64), (128, 128, 64))
    assert set(examples.sample(channels)) == set(range(64))
    assert examples.sample(channels).size <= examples.SAMPLE_SIZE


def test_damaged_examples_are_refused_or_unchanged(tmp_path):
    onnx, case = tmp_path / "m.onnx", MODELS["conv"].case(conv_inputs())
    examples.save(onnx, examples.Examples([case]))
    refused = 0
    for data in damaged(examples.path_for(onnx).read_bytes(), 300):
        examples.path_for(onnx).write_bytes(data)
        try:
            np.testing.assert_equal(vars(examples.load(onnx).cases[0]), vars(case))
        except InputError as error:
            refused += "m.onnx.examples.npz" in error.cause
    assert refused > 250


def test_array_files_never_run_pickled_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    np.savez(examples.path_for(tmp_path / "m.onnx"), manifest=np.array([Trap()]))
    with pytest.raises(InputError, match="is damaged"):
        examples.load(tmp_path / "m.onnx")
    with pytest.raises(InputError, match="Cannot read the arrays"):
        arrays.load_arrays(examples.path_for(tmp_path / "m.onnx"))
    assert not (tmp_path / "sprung").exists()


def test_damaged_onnx_files_are_refused_or_still_well_formed(tmp_path):
    path = MODELS["layers"].write(tmp_path / "m.onnx")
    whole, refused = path.read_bytes(), 0
    assert [n.outputs for n in onnx_file.read(path).nodes] == [("first",), ("second",), ("y",)]
    for data in damaged(whole, 1000):
        path.write_bytes(data)
        try:
            onnx_file.read(path)
        except InputError as error:
            refused += "m.onnx" in error.cause
    assert refused > 700


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"ptrt\xe8\0\0\0", "is a TensorRT engine"),
        (b"PK\3\4", "such as a PyTorch checkpoint"),
        (b"version https://git-lfs", "not an ONNX file"),
    ],
)
def test_other_files_in_place_of_an_onnx_file(tmp_path, data, message):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(InputError, match=message):
        build_engine(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("limit", "read"),
    [
        (onnx_file.MAX_BYTES, build_engine),
        (engine_file.MAX_BYTES, Engine),
        (arrays.MAX_BYTES, arrays.load_arrays),
    ],
)
def test_oversized_files_are_refused_unread(tmp_path, limit, read):
    path = tmp_path / "sparse.bin"
    with open(path, "wb") as file:
        file.truncate(limit + 1)
    with pytest.raises((InputError, EngineError), match=f"limit.* {limit:,}"):
        read(path)
    path.unlink()


@pytest.mark.parametrize("op", parsing.FOREIGN_OPS)
def test_foreign_nodes_are_sent_to_rewrite(tmp_path, op):
    spec = "float32", (1,)
    graph = onnx_writer.model([onnx_writer.node(op, ["x"], ["y"])], {"x": spec}, {"y": spec})
    (tmp_path / "m.onnx").write_bytes(graph)
    with pytest.raises(BuildError, match=f"(?s){op}.*trt-deform rewrite"):
        build_engine(tmp_path / "m.onnx")
