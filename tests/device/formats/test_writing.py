"""Writing loses nothing: not a file of another kind, a side file, a link or a mode."""

import errno
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import released
from tests.data import REPOSITORY
from trt_deform import EngineError, InputError, errors, files
from trt_deform.formats import arrays, destinations, engine_file, examples, feeds
from trt_deform.formats.orders import Order
from trt_deform.library import backend, compiler

RELEASED = released.FOLDER / "f4288ae"
FACTS = {"onnx": "m.onnx", "tensorrt": "", "gpu": "", "block_size": "", "shapes": {}, "arch": 0}
CASE = examples.Case({"x": np.ones(2)}, {"y": np.zeros(2)})


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_engine(name, body, **facts):
    plan = memoryview(b"ftrt" + body)
    engine_file.write(Path(name), plan, fp16=False, tf32=False, **FACTS, **facts)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


KINDS = ("ONNX", "ENGINE", "TIMING_CACHE", "EXAMPLES", "ARRAYS", "RECORD", "REPORT", "LIBRARY")


@pytest.mark.parametrize(
    ("name", "data", "allowed"),
    [
        ("model", b"\x08\x08\x12\x07pytorch", "ONNX"),
        ("model.engine", b"\x08\x08\x12\x07pytorch", "ONNX"),
        ("m.onnx", b"version https://git-lfs", "ONNX"),
        ("m.onnx", b"", "ONNX"),
        ("m.onnx", b"ftrt" + bytes(40), "ENGINE TIMING_CACHE"),
        ("m.engine", b"ftrt" + bytes(40), "ENGINE"),
        ("m.engine", bytes(40), "ENGINE"),
        ("m.engine.timing", b"ftrt" + bytes(40), "TIMING_CACHE"),
        ("m.onnx.examples.npz", b"cut", "EXAMPLES"),
        ("out", b"\x93NUMPY\1\0", "ARRAYS"),
        ("m.engine.json", b'{"version": 1, "on', "RECORD"),
        ("times.json", b'{"version": 1, "latency_us": {}}', "REPORT"),
        ("copy.so", b"\x7fELF" + bytes(5000) + b"td_build_info", "LIBRARY"),
        ("libnvinfer.so", b"\x7fELF" + bytes(5000), ""),
        ("labels.json", b'\xef\xbb\xbf{"images": []}', ""),
        ("m.onnx", b"PK\3\4" + bytes(26) + b"archive/data.pkl\0", ""),
        ("m.onnx", b"\x08\x04\x12" + bytes(5) + b'{"weight"', ""),
        ("m.engine", b"\x89PNG\r\n", ""),
        ("net.py", b"import torch", ""),
        ("__init__.py", b"", ""),
        ("notes", b"to do", ""),
        ("temporary", b"", " ".join(KINDS)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_is_replaced_only_by_its_own_kind(name, data, allowed):
    Path(name).write_bytes(data)
    os.symlink(name, "link")
    for kind in KINDS:
        for path in (name, "link"):
            if kind in allowed.split():
                destinations.check(path, getattr(destinations, kind))
            else:
                with pytest.raises(InputError, match=r"would overwrite|is the name of"):
                    destinations.check(path, getattr(destinations, kind))


def test_a_pipe_is_not_replaced():
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="not a regular file"):
        destinations.check("pipe", destinations.REPORT)
    with pytest.raises(InputError, match="not a regular file"):
        files.write_bytes("pipe", b"")
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("step", range(3))
@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, ""), InputError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_files_change_together_or_not_at_all(monkeypatch, links, step, failure, raised):
    def replace(*paths):
        if next(steps) == step:
            raise failure
        os.rename(*paths)

    def no_link(*_, **__):
        raise PermissionError

    before, steps = {"main": b"1", "side": b"2", "gone": b"3"}, iter(range(9))
    for name, data in before.items():
        Path(name).write_bytes(data)
    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(os, "link", os.link if links else no_link)
    names, gone = ["main", "side", "new"], [Path("gone")]
    with pytest.raises(raised), files.replacing_together(names, gone):
        pass
    assert contents() == before
    with files.replacing_together(names, gone):
        pass
    assert contents() == dict.fromkeys(names, b"")


def test_links_and_modes_survive():
    write_engine("v1/m.engine", b"old")
    os.chmod("v1/m.engine", 0o600)
    os.chmod("v1/m.engine.json", 0o640)
    os.symlink("v1/m.engine", "current.engine")
    write_engine("current.engine", b"newer")
    assert os.path.islink("current.engine")
    assert sorted(os.listdir()) == ["current.engine", "v1"]
    assert [path.stat().st_mode & 0o777 for path in sorted(Path("v1").iterdir())] == [0o600, 0o640]
    for name in ("current.engine", "v1/m.engine"):
        plan, record = engine_file.read(Path(name))
        assert (plan, record.size) == (b"ftrtnewer", 9)


def test_side_files_are_found_in_a_store_of_blobs():
    write_engine("m.engine", b"plan")
    for name, blob in [("m.engine", "1f"), ("m.engine.json", "2e")]:
        os.rename(name, blob)
        os.symlink(blob, name)
    assert engine_file.read(Path("m.engine"))[1].size == 8


def test_leftovers_are_cleared_once_their_writer_is_dead():
    script = (
        "import sys; from trt_deform import files\n"
        "with files.replacing(sys.argv[1]): print(flush=True); sys.stdin.read()"
    )
    arguments = [sys.executable, "-c", script, os.path.abspath("m.onnx")]
    pipe = subprocess.PIPE
    with subprocess.Popen(arguments, cwd=REPOSITORY, stdin=pipe, stdout=pipe) as writer:
        writer.stdout.readline()
        files.write_bytes("m.onnx", b"1")
        assert len(contents()) == 2
        writer.kill()
    files.write_bytes("other", b"2")
    assert contents() == {"m.onnx": b"1", "other": b"2"}


def test_stale_examples_are_named_and_the_remedy_can_be_pasted():
    onnx = Path("-it's; mine.onnx")
    onnx.write_bytes(b"one model")
    examples.save(onnx, examples.Examples([CASE]))
    assert examples.load_if_current(onnx)[0].cases
    onnx.write_bytes(b"two model")
    with pytest.raises(errors.StaleError, match=r"examples\.npz is stale") as caught:
        examples.load(onnx)
    assert shlex.split(caught.value.remedy.split("`")[1])[2] == f"./{onnx}"
    saved, note = examples.load_if_current(onnx)
    assert saved is None
    assert "is stale" in note


def test_examples_keep_their_orders_and_tolerance():
    order = Order({"y": [1]}, {"y": [0]}, [np.int64(3)], [1], ragged=True)
    ordered = examples.Case(CASE.inputs, CASE.outputs, orders=[order])
    examples.save("m.onnx", examples.Examples([ordered, CASE], tolerance=np.float32(0.25)))
    saved = examples.load("m.onnx")
    assert ([case.orders for case in saved.cases], saved.tolerance) == ([[order], None], 0.25)


def test_examples_written_by_hand_need_no_identity():
    manifest = json.dumps({"version": 2, "cases": [{"inputs": ["x"], "outputs": ["y"]}]})
    values = {"0.inputs.0": np.ones(2, ">f4"), "0.outputs.0": np.zeros(2)}
    np.savez("m.onnx.examples.npz", manifest=np.frombuffer(manifest.encode(), np.uint8), **values)
    Path("m.onnx").write_bytes(b"any model")
    np.testing.assert_equal(vars(examples.load("m.onnx").cases[0]), vars(CASE))


def test_an_engine_knows_its_model_and_its_record():
    Path("m.onnx").write_bytes(b"one model")
    write_engine("m.engine", b"plan", onnx_sha256=files.digest("m.onnx"))
    record = engine_file.read_record("m.engine")
    assert not engine_file.staleness(record, "m.onnx")
    Path("m.onnx").write_bytes(b"two model")
    assert "built from another model" in engine_file.staleness(record, "m.onnx")
    Path("m.engine").write_bytes(b"ftrtfrom trtexec")
    with pytest.raises(EngineError, match=r"m\.engine\.json is stale"):
        engine_file.read(Path("m.engine"))


def test_side_files_of_version_1_open_whole():
    for onnx in RELEASED.glob("*.onnx"):
        saved = examples.load(onnx)
        with np.load(examples.path_for(onnx)) as stored:
            count = sum(len(c.inputs) + len(c.outputs) + len(c.layers) for c in saved.cases)
            assert count == len(stored.files) - 1
        assert saved.cases[0].orders is None
    _, record = engine_file.read(RELEASED / "odd_conv.engine")
    assert (record.arch, engine_file.staleness(record, RELEASED / "attention.onnx")) == (90, "")
    for name, other in [("engine", "TIMING_CACHE"), ("engine.timing", "ENGINE")]:
        Path("nameless").write_bytes((RELEASED / f"odd_conv.{name}").read_bytes())
        with pytest.raises(InputError, match="would overwrite"):
            destinations.check("nameless", getattr(destinations, other))


@pytest.mark.parametrize(("code", "said"), [(errno.ENOSPC, "no space"), (errno.EDQUOT, "quota")])
def test_a_full_disk_is_said_so(monkeypatch, code, said):
    def fail(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError, match=f"Cannot write m.engine: .*{said}"):
        write_engine("m.engine", b"plan")
    assert not contents()


def test_a_lack_of_memory_is_not_damage_nor_the_reverse(monkeypatch):
    examples.save("m.onnx", examples.Examples([CASE]))
    np.save("x.npy", np.ones(2))
    huge = Path("x.npy").read_bytes().replace(b"(2,), }" + b" " * 14, b"(200000000000000,), }")
    Path("huge.npy").write_bytes(huge)
    with pytest.raises(InputError, match="too short"):
        arrays.load_arrays("huge.npy")
    monkeypatch.setattr(np.lib.format, "read_array", lambda *_, **__: np.empty(1 << 58))
    for read, name in [(examples.load, "m.onnx"), (arrays.load_arrays, "x.npy")]:
        with pytest.raises(errors.ResourceError, match="out of memory"):
            read(name)
    assert not errors.shortage(FileNotFoundError(errno.ENOENT, "", "out of memory.onnx"))


@pytest.mark.parametrize(
    ("logged", "said"),
    [
        ("[defaultAllocator.cpp::allocate::20] Error Code 1: Cuda Runtime (out of memory)", "GPU"),
        ("Error Code 2: OutOfMemory (no further information)", "GPU"),
        ("In node 3 (importConv): std::bad_alloc", "machine"),
    ],
)
def test_tensorrts_lack_of_memory_does_not_blame_the_target(logged, said):
    cause, remedy = backend.explain("It failed", ["Something else", logged], "Change the target.")
    assert f"{said} is out of memory" in cause
    assert "target" not in remedy


def test_a_killed_compiler_ran_out_of_memory():
    Path("log").write_text("c++: fatal error: Killed signal terminated program cc1plus\n")
    assert "out of memory" in compiler.failure(Path("log")).cause


def test_large_folders_are_sampled_in_pairs():
    for name in "ab":
        os.mkdir(name)
        for index in range(64):
            np.save(f"{name}/{index:02}.npy", index)
    reader = feeds.Reader({"a": feeds.Slot(), "b": feeds.Slot()}, None)
    found = [(inputs["a"], inputs["b"]) for inputs in reader.examples(["a", "b=b"])]
    assert found == [(index, index) for index in range(0, 64, 2)]
    os.unlink("b/00.npy")
    with pytest.raises(InputError, match="cannot be paired"):
        reader.examples(["a", "b=b"])
