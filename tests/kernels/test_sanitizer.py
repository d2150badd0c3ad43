"""Every plan of a sample of cases under compute-sanitizer."""

import shutil
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest

from benchmarks.gpu import GpuNode
from trt_deform.library import abi
from trt_deform.operators import nodes
from trt_deform.system import driver

from . import cases
from .chain_cases import CHAINS
from .detector_cases import DECODINGS, FRAMES, chain, random_frames
from .emulation import GuardedBuffer

NAMES = [name for name in cases.FIELD if "wild" in name or "map of" in name]
SEEDS = range(6)
BY_QUADS = {"attn": cases.attn, "attn_int8": cases.attn_int8}
HARD = {"frame": FRAMES, "decode": DECODINGS}


def for_memcheck(op, dtype):
    if op == "chain":
        return [make(dtype) for make in CHAINS.values()]
    if op in HARD:  # odd sizes and pitches, wrong layouts, and scores that are not finite
        hard = [make() for make in HARD[op].values() if dtype == "float32"]
        return hard + [cases.EVERY_OPERATOR[op](dtype, seed) for seed in range(14)]
    random = [cases.RANDOM[op](dtype, seed).image(0) for seed in SEEDS]
    if op in BY_QUADS and dtype == "float16":
        random += [cases.random_quads(BY_QUADS[op], seed) for seed in SEEDS]
    field = [cases.FIELD[name](dtype) for name in NAMES]
    return random + [case for case in field if case.op == random[0].op]


def for_racecheck(op, dtype):
    """Every use of shared memory, in few blocks: racecheck takes minutes over the other cases."""
    if op == "frame":  # by the table in several pieces, and sample by sample
        names = ("aligned rows", "odd rows", "skipped pixels", "one tap more")
        some = [FRAMES[name]().image(slot) for name in names for slot in (0, 5)]
        return some if dtype == "float32" else [random_frames(0).image(0)]
    if op == "decode":  # kept boxes in shared memory and in the workspace; several chunks
        names = ("a crowd", "tied after a few", "centernet not finite")
        return [DECODINGS[name]() for name in names] if dtype == "float32" else [chain(800)]
    return {
        "conv": [
            cases.conv(dtype, (1, 32, 4, 5), 8, (2, 3), offset_groups=2),  # refills the tap table
            cases.conv(dtype, (1, 72, 4, 5), 8),  # several chunks of channels, and every split
        ],
        "chain": [CHAINS[name](dtype) for name in ("decoder", "every kind", "wide in a row")],
        "conv_int8": [cases.conv_int8(dtype, (1, 144, 4, 5), 8, (2, 3))],
        "attn_int8": [cases.attn_int8(dtype, 1, queries=9)],
        "layer_norm": [cases.layer_norm(dtype, (3, 24))],
        "group_norm": [cases.group_norm(dtype, (1, 20, 4, 6), group_size=10)] * 2,
        "dense_attn": [cases.dense_attn(dtype, 1, 9, 5, 1)],
        "upsample": [cases.upsample(dtype)],
        "flatten_maps": [cases.random_flatten_maps(dtype, 0)],
        "gather_rows": [cases.random_gather_rows(dtype, 0)],
        "aggregate": [
            cases.aggregate(dtype, (1, 17, 9, 32), groups=2, packed=1),
            cases.aggregate(dtype, (1, 9, 10, 32), np.float32, groups=1, softmax=1),
            cases.aggregate(dtype, (1, 5, 6, 12)),
            cases.aggregate(dtype, (1, 5, 3, 64)),
            cases.aggregate(dtype, (1, 5, 6, 24), groups=2),
        ],
        "attn": [
            cases.attn(dtype, 1, queries=9, softmax=1, reference_mode=2),
            cases.attn(dtype, 1, [(4, 5), (2, 3)], queries=None, heads=3, size=5),
        ],
        "multiview": [  # with few threads, both tables are filled several times
            cases.multiview(dtype, 1, anchors=2, points=50, spread=0.6),
            cases.multiview(dtype, 1, anchors=2, size=3, gate=0),
        ],
    }[op]


SAMPLES = {"racecheck": for_racecheck, "memcheck": for_memcheck}


def launch_everything(library_path, tool, op):
    library, launches = abi.Library(library_path), 0
    with driver.primary_context(0), pytest.MonkeyPatch.context() as patch:
        for dtype in ("float32", "float16"):
            for i, case in enumerate(SAMPLES[tool](op, dtype)):
                older = case.op in (nodes.CONV, nodes.CONV_INT8, nodes.CHAIN) and dtype == "float16"
                for path in ("", "simt", "wmma") if older else ("",):
                    patch.setenv("TRT_DEFORM_FORCE_PATH", path)
                    node = GpuNode(library, case, hwc8=i % 3 > 0)
                    for plan in node.plans():
                        node.enqueue(plan)
                        launches += 1
                    node.read()
    print(launches, "launches")


@pytest.mark.gpu
@pytest.mark.parametrize("op", cases.EVERY_OPERATOR)
@pytest.mark.parametrize("tool", SAMPLES)
def test_sanitizer_finds_nothing(library, tool, op, record_property):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer")
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1"]
    command += [sys.executable, "-m", __name__, library.path, tool, op]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout[:4000]
    assert " launches" in result.stdout
    assert "SUMMARY: 0 errors" in result.stdout or "(0 errors, 0 warnings)" in result.stdout
    record_property(f"{tool} of {op}", " ".join(result.stdout.split()[-14:]))


@pytest.mark.slow
@pytest.mark.parametrize("op", HARD)
@pytest.mark.parametrize("tool", SAMPLES)
def test_the_samples_launch_on_the_cpu(emulated, tool, op, monkeypatch, capsys):
    monkeypatch.setattr(GpuNode, "buffer", GuardedBuffer)
    monkeypatch.setattr(driver, "primary_context", nullcontext)
    launch_everything(emulated.path, tool, op)
    assert int(capsys.readouterr().out.split()[0]) >= 20


if __name__ == "__main__":
    launch_everything(*sys.argv[1:])
