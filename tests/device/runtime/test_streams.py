"""Runs that have not finished, and arrays that share memory: on the fakes, and on the GPU."""

import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from tests.device import onnx_writer
from tests.device.fake_cuda import NOT_READY
from tests.device.models import conv_inputs, convolve
from tests.device.runtime.test_engine import altered, check, new_stream, upload
from trt_deform import Engine, InputError, build_engine
from trt_deform.operators import nodes
from trt_deform.runtime import memory
from trt_deform.runtime.session import WARM_RUNS
from trt_deform.system import driver

HOLD_MICROSECONDS = 300_000
FIRST, SECOND = conv_inputs(2, seed=1), conv_inputs(2, seed=2)
TWICE = {**FIRST, "x": convolve(**FIRST)}  # the inputs of a run on the result for FIRST


class Stream:
    """Like torch's: an object with a handle."""

    def __init__(self, handle):
        self.cuda_stream = handle


def hold(stream):
    """Make the stream's later work wait, with a function that needs neither CUDA nor Python."""
    with driver.primary_context(0):
        sleep, argument = ctypes.CDLL(None).usleep, ctypes.c_void_p(HOLD_MICROSECONDS)
        driver.call("cuLaunchHostFunc", ctypes.c_void_p(stream), sleep, argument)


def busy(stream):
    with driver.primary_context(0):
        return driver._library().cuStreamQuery(ctypes.c_void_p(stream)) == NOT_READY


def synchronize(stream):
    with driver.primary_context(0):
        driver.synchronize(stream)


def named_stream(array):
    return array.__cuda_array_interface__["stream"]


def part(array, start, shape):
    """A view of a GPU array of 4-byte elements."""
    address = array.__cuda_array_interface__["data"][0] + 4 * start
    return altered(array, shape=shape, data=(address, False), stream=None)


@pytest.fixture
def rig(engine_of):
    """Two engines and two non-blocking streams. A first call, which may wait, has been made."""
    with ExitStack() as stack:
        one, other = (stack.enter_context(new_stream()) for _ in range(2))
        engine, consumer = (stack.enter_context(Engine(engine_of("conv"))) for _ in range(2))
        rig = SimpleNamespace(engine=engine, consumer=consumer, one=one, other=other)
        rig.first, rig.second = upload(engine, FIRST), upload(engine, SECOND)
        engine(rig.second), consumer(rig.second)
        yield rig
        del rig.first, rig.second  # pytest keeps the rig until after the check for leaks


@pytest.mark.parametrize("wrap", [int, Stream])
def test_the_recommended_loop_never_gives_the_previous_frame(rig, wrap):
    out = rig.engine(rig.first)
    for _ in range(WARM_RUNS + 1):
        rig.engine(rig.first, out=out, stream=wrap(rig.one))
    rig.consumer(rig.second, out=out)  # the previous frame
    assert named_stream(out["y"]) is None
    hold(rig.one)
    rig.engine(rig.first, out=out, stream=wrap(rig.one))
    assert rig.engine.replaying and busy(rig.one)
    assert named_stream(out["y"]) == rig.one
    check({"y": out["y"].numpy()}, FIRST)
    hold(rig.one)
    rig.engine(rig.second, out=out, stream=wrap(rig.one))  # at other addresses, so with no graph
    check({"y": out["y"].numpy()}, SECOND)


@pytest.mark.parametrize("start", [0, 64, 65])
def test_an_array_waits_for_a_run_that_fills_a_view_of_it(rig, start):
    whole = rig.engine.to_device("x", np.zeros(600))
    hold(rig.one)
    rig.engine(rig.first, out={"y": part(whole, start, FIRST["x"].shape)}, stream=rig.one)
    check({"y": whole.numpy()[start : start + 480].reshape(FIRST["x"].shape)}, FIRST)


@pytest.mark.parametrize("finished", [True, False])
def test_a_result_outlives_its_stream(rig, finished):
    with new_stream() as stream:
        hold(stream)
        result = rig.engine(rig.first, stream=stream)["y"]
        if finished:
            synchronize(stream)
    check(rig.consumer(result, rig.first["offset"]), TWICE)
    check({"y": result.numpy()}, FIRST)
    assert named_stream(result) is None
    check(rig.engine(rig.second, out={"y": result}), SECOND)


def test_a_stream_object_lives_as_long_as_an_array_names_it(rig):
    stream = Stream(rig.one)
    result, alive = rig.engine(rig.first, stream=stream)["y"], weakref.ref(stream)
    del stream
    rig.engine.close()
    assert alive() and named_stream(result) == rig.one
    del result
    assert not alive()


@pytest.mark.gpu
def test_a_result_outlives_pycudas_stream(real_engine):
    gpu = memory.gpu(0)
    with Engine(real_engine("conv")) as engine, gpu.owning():
        stream = gpu.cuda.Stream(1)
        result = engine(upload(engine, FIRST), stream=stream)
        stream.synchronize()
        del stream
        check(result, FIRST)
        engine.close()
        del result


@pytest.mark.parametrize("on_a_stream", [True, False])
def test_a_refilled_output_feeds_another_engine(rig, on_a_stream):
    out = rig.engine(rig.second)
    hold(rig.one)
    rig.engine(rig.first, out=out, stream=rig.one)
    stream = rig.other if on_a_stream else None
    check(rig.consumer(out["y"], rig.first["offset"], stream=stream), TWICE)


@pytest.mark.parametrize("how", ["refilled", "dropped", "freed"])
def test_an_array_is_left_alone_until_another_engine_has_read_it(rig, how):
    middle = rig.engine(rig.first)
    hold(rig.other)
    outputs = rig.consumer(middle["y"], rig.first["offset"], stream=rig.other)
    assert busy(rig.other)
    if how == "refilled":
        check(rig.engine(rig.second, out=middle, stream=rig.one), SECOND)
    elif how == "dropped":  # the engine takes its buffer for the next result
        del middle
        check(rig.engine(rig.second, stream=rig.one), SECOND)
    else:
        rig.engine.close()
        del middle
    check(outputs, TWICE)


def test_two_engines_fill_one_array_in_the_order_of_the_calls(rig):
    out = rig.engine(rig.second)
    hold(rig.one)
    rig.engine(rig.first, out=out, stream=rig.one)
    rig.consumer(rig.second, out=out, stream=rig.other)
    synchronize(rig.other)
    synchronize(rig.one)
    check(out, SECOND)


def test_reading_a_result_does_not_wait_for_a_later_run(fake_engine):
    with Engine(fake_engine("conv")) as engine, new_stream() as stream:
        first, second = upload(engine, FIRST), upload(engine, SECOND)
        earlier, later = engine(first, stream=stream), engine(second, stream=stream)
        check(earlier, FIRST)
        assert busy(stream)
        check(later, SECOND)


def test_another_thread_closes_the_engine_during_a_run(rig):
    hold(rig.one)
    outputs = rig.engine(rig.first, stream=rig.one)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rig.engine.close).result()
    check(outputs, FIRST)


def test_a_result_in_a_reference_cycle_returns_its_buffer_whole(rig):
    cycle = [rig.engine(rig.first)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    result = rig.engine(rig.second)
    check(rig.consumer(result["y"], rig.second["offset"]), {**SECOND, "x": convolve(**SECOND)})


def test_a_steady_loop_on_a_stream_makes_no_events(fake_engine, fake_gpu):
    with Engine(fake_engine("conv")) as engine, new_stream() as stream:
        on_gpu, counts = upload(engine, FIRST), []
        out = engine(on_gpu)
        for _ in range(8):
            engine(on_gpu, out=out, stream=stream), engine(on_gpu, stream=stream)
            counts.append((len(fake_gpu.events), fake_gpu.allocation_count))
    assert len(set(counts[2:])) == 1


@pytest.mark.parametrize(("source", "target"), [(0, 0), (0, 64), (64, 0), (0, 1), (0, 448)])
def test_an_output_may_overlap_an_input(engine_of, source, target):
    shape, values = FIRST["x"].shape, np.zeros(1024, np.float32)
    values[source : source + 480] = FIRST["x"].ravel()
    with Engine(engine_of("conv")) as engine:
        whole, offset = engine.to_device("x", values), engine.to_device("offset", FIRST["offset"])
        for _ in range(WARM_RUNS + 2):
            x = whole.numpy()[source : source + 480].reshape(shape)
            engine(part(whole, source, shape), offset, out={"y": part(whole, target, shape)})
            check({"y": whole.numpy()[target : target + 480].reshape(shape)}, {**FIRST, "x": x})
        assert engine.replaying
        on_host = FIRST["x"].copy()
        check(engine(on_host, offset, out={"y": on_host}), FIRST)


@pytest.mark.gpu
def test_a_large_dcnv4_in_place(tmp_path):
    """Large enough that some blocks start after others have written their pixels."""
    random = np.random.default_rng(0)
    inputs = {
        name: random.standard_normal((4, 120, 120, channels), np.float32)
        for name, channels in {"x": 64, "offset": 72, "mask": 36}.items()
    }
    onnx = tmp_path / "m.onnx"
    attributes = {"padding": (1, 1), "groups": 4}
    onnx.write_bytes(onnx_writer.plugin_model(nodes.AGGREGATE, inputs, [], attributes))
    with Engine(build_engine(onnx, block_size="default", progress=False)) as engine:
        ((name, expected),) = engine(inputs).items()
        on_gpu = upload(engine, inputs)
        engine(on_gpu, out={name: on_gpu["x"]})
    assert expected.any()
    assert np.array_equal(on_gpu["x"].numpy(), expected)


@pytest.mark.parametrize("on_gpu", [True, False])
def test_two_outputs_may_share_a_buffer_but_no_element(engine_of, on_gpu):
    a, b = np.int32([[5, 6, 7], [8, 9, 10]]), np.int32([[1, 2, 3], [3, 2, 1]])
    with Engine(engine_of("integers")) as engine:
        whole = engine.to_device("a", np.zeros(12)) if on_gpu else np.zeros(12, np.int32)

        def view(start):
            return part(whole, start, (2, 3)) if on_gpu else whole[start : start + 6].reshape(2, 3)

        for start in (0, 5):
            with pytest.raises(InputError, match=r"out\['sum'\] and out\['difference'\] share"):
                engine(a, b, out={"sum": view(0), "difference": view(start)})
        assert not np.asarray(whole).any()
        engine(a, b, out={"sum": view(0), "difference": view(6)})
        assert np.array_equal(np.asarray(whole).reshape(2, 2, 3), [a + b, a - b])

        x, y = (engine.to_device("a", array) if on_gpu else array.copy() for array in (a, b))
        engine(x, y, out={"sum": y, "difference": x})
        assert np.array_equal(y, a + b) and np.array_equal(x, a - b)
