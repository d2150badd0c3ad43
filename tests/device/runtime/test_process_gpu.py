"""What takes a real GPU and a process of its own, or many calls."""

import ctypes
import gc
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.data import REPOSITORY
from tests.device.models import conv_inputs
from trt_deform import Engine
from trt_deform.system import driver

pytestmark = pytest.mark.gpu

PRELUDE = """
import ctypes, shutil, sys, threading

def check(engine):
    from tests.device.models import conv_inputs, convolve, relative_error
    assert relative_error(engine(conv_inputs())["y"], convolve(**conv_inputs())) < 1e-5

def use_torch():
    '''Where torch is not installed: take the primary context as its CUDA runtime does.'''
    if sys.argv[2] == "torch":
        import torch
        assert torch.ones(4, device="cuda").sum().item() == 4
        return
    cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(64)) == 0
    assert cuda.cuMemsetD8_v2(memory, 0, ctypes.c_size_t(64)) == cuda.cuCtxSynchronize() == 0

def load():
    import trt_deform
    return trt_deform.Engine(sys.argv[1])
"""
SCRIPTS = {
    "fresh process": """
check(load())
assert not {"torch", "onnx"} & set(sys.modules)
""",
    "torch before": "use_torch(); engine = load(); check(engine); use_torch(); check(engine)",
    "torch after": "engine = load(); check(engine); use_torch(); check(engine); use_torch()",
    "pycuda.autoinit": "import pycuda.autoinit; engine = load(); check(engine)",
    "loaded by a thread that has ended": """
engines = []
thread = threading.Thread(target=lambda: engines.append(load()))
thread.start(); thread.join()
check(engines[0])
""",
    "library loaded twice": """
from trt_deform.library import backend
first = load()
path = backend.load_plugins(0).path
ctypes.CDLL(path), ctypes.CDLL(shutil.copy(path, sys.argv[3]))
check(load()); check(first)
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_in_a_new_process(real_engine, tmp_path, name):
    torch = "torch" if importlib.util.find_spec("torch") else "stand-in"
    script = PRELUDE + SCRIPTS[name]
    done = subprocess.run(
        [sys.executable, "-c", script, real_engine("conv"), torch, tmp_path],
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert not any(word in done.stderr for word in ("PyCUDA", "Exception", "ERROR")), done.stderr


def gpu_microseconds(engine, calls=2000):
    """The GPU's own time for one call: the graph, launched back to back."""
    stream = ctypes.c_void_p()
    with driver.primary_context(0):
        driver.call("cuStreamCreate", ctypes.byref(stream), 1)
        start = time.perf_counter()
        for _ in range(calls):
            engine._session.graph.launch(stream.value)
        driver.synchronize(stream.value)
        elapsed = time.perf_counter() - start
        driver.call("cuStreamDestroy_v2", stream)
    return 1e6 * elapsed / calls


@pytest.mark.parametrize("with_out", [True, False])
def test_overhead_with_inputs_on_the_gpu(real_engine, with_out):
    with Engine(real_engine("conv")) as engine:
        inputs = {name: engine.to_device(name, a) for name, a in conv_inputs().items()}
        out = engine(**inputs) if with_out else None
        times = []
        for _ in range(3000):
            start = time.perf_counter()
            engine(**inputs, out=out)
            times.append(1e6 * (time.perf_counter() - start))
        call, gpu = np.median(times), gpu_microseconds(engine)
    print(f"\nout={with_out}: call {call:.1f} us, GPU {gpu:.1f} us, overhead {call - gpu:.1f} us")
    assert call - gpu < 50


def memory_in_use():
    """MiB on the host and on the GPU, the latter counted from an arbitrary start."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    with driver.primary_context(0):
        return np.array([resident, -driver.free_memory()]) / 2**20


def growth(title, step, warm_up, count):
    for index in range(warm_up):
        step(index)
    before = memory_in_use()
    for index in range(count):
        step(index)
    host, gpu = memory_in_use() - before
    print(f"\n{count:,} {title}: host {host:+.2f} MiB, GPU {gpu:+.2f} MiB")
    return max(host, gpu)


def test_memory_is_flat_over_100_000_calls(real_engine):
    with Engine(real_engine("conv")) as engine:
        on_gpu = {name: engine.to_device(name, a) for name, a in conv_inputs(2).items()}
        calls = [on_gpu, conv_inputs(1), conv_inputs(4)]
        # The inputs change every 500 calls, so that graphs are captured and dropped too.
        assert growth("calls", lambda i: engine(calls[i // 500 % 3]), 3000, 100_000) < 4


def test_memory_is_flat_over_100_loads(real_engine):
    path, inputs = real_engine("conv"), conv_inputs()

    def load(_):
        with Engine(path) as engine:
            for _ in range(4):
                engine(inputs)

    assert growth("loads", load, 5, 100) < 8
