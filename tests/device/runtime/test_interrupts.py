"""After Ctrl-C anywhere in a call, the thread is as it was and the next call is right."""

import contextlib
import gc
import itertools
import signal
import sys
import threading

import numpy as np
import pytest

import trt_deform
from tests.device.models import LARGEST_BATCH
from trt_deform import Engine, EngineError
from trt_deform.runtime import memory, session
from trt_deform.system import driver

BATCHES = range(1, LARGEST_BATCH + 1)
INPUTS = {n: {"x": np.random.default_rng(n).random((n, 3, 4, 6), np.float32)} for n in BATCHES}
TRACED = (
    trt_deform.__path__[0] + "/runtime/",
    driver.__file__.rpartition("/")[0],
    contextlib.__file__,
)


@pytest.fixture(autouse=True)
def destructors(monkeypatch):
    """An interrupt inside one is only reported. pytest would keep it, and with it its frames."""
    others = []
    monkeypatch.setattr(sys, "unraisablehook", lambda what: others.append(what.exc_type))
    yield
    assert set(others) <= {KeyboardInterrupt}


def check(engine, batch):
    assert np.array_equal(engine(INPUTS[batch])["y"], -INPUTS[batch]["x"])


def interrupted(call, kind, number):
    """Raise at the `number`th line or opcode of the runner. False if the call has no such step."""
    steps, struck = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(TRACED):
            return None
        frame.f_trace_opcodes = kind == "opcode"
        if event == kind and next(steps) == number:
            struck.append(True)
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
    return bool(struck)


def warm(engine, calls, **options):
    for _ in range(calls):
        engine(INPUTS[1], **options)


def capturing(engine):
    warm(engine, session.WARM_RUNS)
    return lambda: engine(INPUTS[1])


def dropping_a_graph_for_larger_buffers(engine):
    warm(engine, session.WARM_RUNS + 1)
    return lambda: engine(INPUTS[2])


def on_a_stream(engine):
    warm(engine, 1, on_device=True, stream=0)
    on_gpu = {name: engine.to_device(name, array) for name, array in INPUTS[1].items()}
    return lambda: engine(on_gpu, stream=0)["y"].numpy()


def profiling(engine):
    warm(engine, 1)
    return lambda: engine.profile(INPUTS[1], runs=1)


@pytest.mark.parametrize("kind", ["line", pytest.param("opcode", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "prepare", [capturing, dropping_a_graph_for_larger_buffers, on_a_stream, profiling]
)
def test_an_interrupt_at_every_step(request, engine_of, prepare, kind):
    path = engine_of("image")
    fake = request.getfixturevalue("fake_gpu") if "fake" in request.node.name else None
    if kind == "opcode" and fake and request.config.getoption("--gpu"):
        pytest.skip("takes minutes, and needs no GPU")
    # Each step loads the engine anew, so on a GPU only some of them are tried.
    for number in itertools.count(step=1 if fake else 5 if kind == "line" else 61):
        with Engine(path) as engine:
            context = driver.current_context()
            struck = interrupted(prepare(engine), kind, number)
            assert driver.current_context() == context and not memory.gpu(0).current._inside
            assert not engine._lock._lock.locked() and not (fake and fake._captures)
            for batch in (1, 2) if number % 2 else (2, 1):
                check(engine, batch)
            if number % 16 == 0:
                warm(engine, session.WARM_RUNS)
                assert engine.replaying
        if not struck:
            break
    assert number > 200
    if fake:  # what was made at the very moment of the interrupt has no owner to free it
        del engine
        gc.collect()
        for handles in (memory.gpu(0).current._owned, fake.allocations, fake.graphs, fake.events):
            handles.clear()


@pytest.mark.gpu
def test_interrupts_from_a_timer(real_engine):
    random, armed, struck = np.random.default_rng(0), [], 0

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        with Engine(real_engine("image")) as engine:
            for _ in range(300):
                try:
                    armed.append(True)
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 3e-3))
                    for batch in list(BATCHES) * 10:
                        for _ in range(session.WARM_RUNS + 2):
                            engine(INPUTS[batch])
                    armed.clear()
                except (KeyboardInterrupt, EngineError):  # TensorRT's, from a Python plugin
                    armed.clear()
                    struck += 1
                for batch in random.permutation(BATCHES):
                    check(engine, batch)
            other = threading.Thread(target=check, args=(engine, 1), daemon=True)
            other.start()
            other.join(30)
            assert not other.is_alive()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert struck > 150
