"""Exits and forks, each in a process of its own: on the fakes, and on the GPU."""

import subprocess
import sys

import pytest

from tests.data import REPOSITORY
from trt_deform import Error
from trt_deform.system import driver

PRELUDE = """
import atexit, gc, os, sys, threading, time

last_words = []  # run after trt_deform's own exit handler
atexit.register(lambda: [step() for step in last_words])

import trt_deform
from tests.device.models import conv_inputs, convolve, relative_error

if sys.argv[2] == "fake":
    import pytest
    from tests.device import fake_tensorrt
    fake_tensorrt.install(pytest.MonkeyPatch())

def load():
    return trt_deform.Engine(sys.argv[1])

def check(outputs):
    assert relative_error(outputs["y"], convolve(**inputs)) < 1e-5

def in_a_daemon(step):
    '''Returns once the loop is under way.'''
    going = threading.Event()
    def loop():
        while True:
            step()
            going.set()
    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    assert going.wait(60)
    return thread

def in_a_child(step):
    '''The child leaves by Python's ordinary exit, with its handlers and destructors.'''
    child = os.fork()
    if not child:
        import signal
        signal.alarm(30)
        step()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

def refused(step):
    try:
        step()
    except trt_deform.Error as error:
        assert "spawn" in error.remedy, error
    else:
        raise AssertionError("not refused")

inputs = conv_inputs()
"""
LOADED = """
engine = load()
on_gpu = {name: engine.to_device(name, array) for name, array in inputs.items()}
result = engine(on_gpu, stream=0)
"""
SCRIPTS = {
    "daemons": LOADED
    + """
in_a_daemon(lambda: engine(inputs))
in_a_daemon(lambda: engine(on_gpu, stream=0)["y"].numpy())
in_a_daemon(lambda: engine.to_device("x", inputs["x"]))
print("done")
""",
    "daemon_that_loads": "in_a_daemon(lambda: load()(inputs)); print('done')",
    "exit_during_a_call": LOADED
    + """
from trt_deform.runtime.session import Session
execute, started, finished = Session._execute, threading.Event(), []

def slowly(session, queue):
    started.set()
    time.sleep(0.3)
    execute(session, queue)
    finished.append(True)

def report():
    assert len(finished) == count + 1
    thread.join(10)
    assert not thread.is_alive()
    check(result)
    print("done")

Session._execute = slowly
thread = in_a_daemon(lambda: engine(inputs))
started.clear()
started.wait()
count = len(finished)
last_words.append(report)
""",
    "exit_handler": LOADED + "atexit.register(lambda: (check(engine(inputs)), print('done')))",
    "fork": LOADED
    + """
def use():
    refused(lambda: engine(inputs))
    refused(lambda: engine(on_gpu))
    refused(lambda: engine.to_device("x", inputs["x"]))
    refused(lambda: engine.profile(inputs))
    refused(lambda: result["y"].__cuda_array_interface__)
    refused(result["y"].numpy)
    refused(engine.layers)
    refused(load)
    engine.close()

def collect():
    global engine, on_gpu, result
    del engine, on_gpu, result
    gc.collect()

check(engine(inputs))
with engine._lock:  # as if another thread were in a call
    in_a_child(use)
in_a_child(collect)
in_a_child(lambda: None)
check(result), check(engine(inputs)), check(engine(on_gpu))
print("done")
""",
    "fork_before_loading": "in_a_child(lambda: check(load()(inputs))); print('done')",
}


def run(script, path, kind):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + script, path, kind],
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
    assert not any(word in done.stderr for word in ("PyCUDA", "Traceback", "ERROR")), done.stderr


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name != "fork_before_loading"])
def test_on_the_fakes(fake_engine, name):
    run(SCRIPTS[name], fake_engine("conv"), "fake")


@pytest.mark.gpu
@pytest.mark.parametrize("name", SCRIPTS)
def test_on_the_gpu(real_engine, name):
    run(SCRIPTS[name], real_engine("conv"), "real")


@pytest.mark.gpu
def test_a_fork_after_another_library_has_started_cuda(real_engine):
    script = """
import ctypes
assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
in_a_child(lambda: refused(load))
print("done")
"""
    run(script, real_engine("conv"), "real")


def test_the_drivers_refusal_in_a_forked_child_says_to_spawn(fake_gpu):
    fake_gpu.cuDeviceGetCount = lambda _: 3  # CUDA_ERROR_NOT_INITIALIZED
    with pytest.raises(Error, match="spawn"):
        driver.device()
