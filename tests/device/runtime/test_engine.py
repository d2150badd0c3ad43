"""Engine's calls: on the fakes everywhere, and on the GPU where there is one."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from tests.device import fake_tensorrt
from tests.device.models import conv_inputs, convolve, relative_error
from trt_deform import DeviceArray, Engine, EngineError, InputError
from trt_deform.errors import ResourceError
from trt_deform.library import backend
from trt_deform.runtime import memory
from trt_deform.runtime.session import WARM_RUNS
from trt_deform.system import driver


def check(outputs, inputs):
    assert relative_error(outputs["y"], convolve(**inputs)) < 1e-5


def upload(engine, inputs):
    return {name: engine.to_device(name, array) for name, array in inputs.items()}


def altered(array, **changes):
    """Another library's view of a GPU array."""
    interface = {**array.__cuda_array_interface__, **changes}
    return SimpleNamespace(__cuda_array_interface__=interface, owner=array)


@contextmanager
def new_stream():
    stream = ctypes.c_void_p()
    with driver.primary_context(0):
        driver.call("cuStreamCreate", ctypes.byref(stream), 1)
    yield stream.value
    with driver.primary_context(0):
        driver.call("cuStreamDestroy_v2", stream)


@pytest.fixture
def engine(engine_of):
    with Engine(engine_of("conv")) as loaded:
        yield loaded


def test_describes_itself(engine):
    assert list(engine.inputs) == ["x", "offset"]
    assert engine.inputs["x"].range == ((1, 8, 5, 6), (2, 8, 5, 6), (4, 8, 5, 6))
    assert engine.outputs["y"].dtype == np.float32
    assert [plan["layer"] for plan in engine.plans] == ["y_node"]
    assert "y_node" in [layer["Name"] for layer in engine.layers()]
    assert engine.profile(conv_inputs(), runs=3)["y_node"] > 0


def test_layers_have_their_shapes_though_the_engines_are_dynamic(engine):
    def shape():
        (layer,) = (each for each in engine.layers() if each["Name"] == "y_node")
        assert "dynamic" not in layer["Inputs"][0]["Format/Datatype"]
        return layer["Inputs"][0]["Dimensions"]

    assert shape() == [2, 8, 5, 6]
    inputs = conv_inputs(3)
    for _ in range(4):
        check(engine(inputs), inputs)
        assert shape() == [3, 8, 5, 6]
    engine.profile(inputs, runs=1)
    assert shape() == [2, 8, 5, 6]
    check(engine(inputs), inputs)


def test_calls_go_on_after_profiling(engine):
    inputs = conv_inputs(2)
    on_gpu = upload(engine, inputs)
    with pytest.raises(InputError) as kept:  # its traceback must not keep the context alive
        engine.profile({**inputs, "offset": inputs["offset"][:1]})
    for _ in range(2):
        for _ in range(4):
            check(engine(on_gpu), inputs)
        assert engine.profile(on_gpu, runs=4)["y_node"] > 0
    for _ in range(4):
        check(engine(inputs), inputs)
    assert engine.replaying
    assert "cannot take these inputs together" in str(kept.value)


@pytest.mark.parametrize("mapped", [False, True])
def test_alternating_shapes_leave_earlier_results_intact(engine_of, mapped):
    calls = [conv_inputs(batch, seed) for seed, batch in enumerate([1, 4, 1, 1, 1, 1, 4, 4, 4, 2])]
    with Engine(engine_of("conv"), mapped=mapped) as engine:
        results = [engine(**inputs) for inputs in calls]
    for outputs, inputs in zip(results, calls):
        check(outputs, inputs)


def test_inputs_by_position_or_dict_in_any_layout_and_float_type(engine):
    inputs = conv_inputs(2)
    x, offset = np.asfortranarray(inputs["x"], np.float64), inputs["offset"].astype(">f4")
    check(engine(x, offset), inputs)
    check(engine({"offset": offset.repeat(2, -1)[..., ::2], "x": x.tolist()}), inputs)
    check(engine(x, offset=offset), inputs)


def test_integers_must_fit_and_any_name_can_be_given_in_a_dict(engine_of):
    a = np.array([[1, 2, 2**30]], np.int64)
    with Engine(engine_of("integers")) as engine:
        outputs = engine({"a": a, "out": [[1.0, 0.0, 5.0]]})
        assert outputs["sum"].tolist() == [[2, 2, 2**30 + 5]]
        assert outputs["difference"].tolist() == [[0, 2, 2**30 - 5]]
        for wrong in (a * 4, a + 0.5, a * np.nan):
            with pytest.raises(InputError, match=r"not all of which fit the expected int32"):
                engine(a, wrong)
        with pytest.raises(InputError, match=r"together \(a 2x3, out 3x3\)"):
            engine(np.ones((2, 3)), np.ones((3, 3)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": 0}, "no input 'image': the inputs are x, offset"),
        ({"offset": None}, "No array for offset"),
        ({"x": np.zeros((8, 5, 6))}, r"rank 3 \(8x5x6\); expected rank 4"),
        ({"x": np.zeros((1, 8, 6, 5))}, "shape 1x8x6x5; expected 1x8x5x6 to 4x8x5x6"),
        (conv_inputs(5), "shape 5x8x5x6; expected 1x8x5x6 to 4x8x5x6"),
        (conv_inputs(0), "shape 0x8x5x6"),
        ({"x": conv_inputs(2)["x"]}, "cannot take these inputs together"),
        ({"x": "cat.jpg"}, "expected float32"),
        ({"out": {"z": np.zeros(1)}}, "keys among y; got z"),
        ({"out": {"y": np.zeros((1, 8, 5, 6))}}, "float64; expected a writable array of float32"),
        ({"out": {"y": np.zeros((2, 8, 5, 6), np.float32)}}, "2x8x5x6; expected 1x8x5x6"),
        ({"stream": "fast"}, "not a CUDA stream"),
    ],
)
def test_a_wrong_call_is_refused_and_the_next_one_works(engine, change, message):
    inputs = conv_inputs()
    engine(**inputs)
    with pytest.raises(InputError, match=message):
        engine(**{name: value for name, value in {**inputs, **change}.items() if value is not None})
    check(engine(**inputs), inputs)


@pytest.mark.parametrize("mapped", [False, True])
def test_out_fills_the_callers_arrays(engine_of, mapped):
    inputs = conv_inputs(2)
    with Engine(engine_of("conv"), mapped=mapped) as engine:
        strided = np.zeros((2, 8, 5, 12), np.float32)[..., ::2]
        for target in (strided, engine.to_device("x", np.zeros((2, 8, 5, 6)))):
            assert engine(**inputs, out={"y": target})["y"] is target
            check({"y": target}, inputs)


def test_gpu_inputs_give_gpu_outputs_that_outlive_later_calls_and_the_engine(engine):
    calls = [conv_inputs(2, seed) for seed in range(5)]
    results = [engine(upload(engine, inputs)) for inputs in calls]
    assert isinstance(engine(upload(engine, calls[0]), on_device=False)["y"], np.ndarray)
    assert isinstance(engine(calls[0], on_device=True)["y"], DeviceArray)
    engine.close()
    for outputs, inputs in zip(results, calls):
        assert isinstance(outputs["y"], DeviceArray)
        check(outputs, inputs)
    with pytest.raises(EngineError, match="is closed"):
        engine(calls[0])


def test_gpu_arrays_at_unaligned_addresses(engine):
    inputs = conv_inputs(2)
    whole = {**upload(engine, inputs), "y": engine.to_device("x", np.zeros((2, 8, 5, 6)))}
    second = {}
    for name, array in whole.items():
        address = array.__cuda_array_interface__["data"][0] + array.numpy()[0].nbytes
        assert address % memory.ALIGNMENT
        second[name] = altered(array, shape=(1, *array.shape[1:]), data=(address, False))
    engine(second["x"], second["offset"], out={"y": second["y"]})
    assert not whole["y"].numpy()[0].any()
    check({"y": whole["y"].numpy()[1:]}, {name: array[1:] for name, array in inputs.items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"typestr": "<f2"}, "holds float16; expected float32"),
        ({"strides": (960, 4, 192, 32)}, "not contiguous"),
        ({"data": (4096, False)}, "not in GPU memory"),
    ],
)
def test_unusable_gpu_arrays_are_refused(engine, change, message):
    inputs = upload(engine, conv_inputs())
    with pytest.raises(InputError, match=message):
        engine(altered(inputs["x"], **change), inputs["offset"])


def test_the_graph_is_replayed_on_new_values_and_dropped_when_anything_moves(engine):
    for batch in (2, 1):
        for call in range(WARM_RUNS + 3):
            inputs = conv_inputs(batch, call)
            check(engine(inputs), inputs)
            assert engine.replaying == (call >= WARM_RUNS)
    first, second = conv_inputs(1, 10), conv_inputs(1, 11)
    for inputs, on_gpu in [(first, upload(engine, first)), (second, upload(engine, second))]:
        for call in range(WARM_RUNS + 2):
            check(engine(on_gpu), inputs)
            assert engine.replaying == (call >= WARM_RUNS)


def test_a_failed_capture_falls_back_to_plain_launches(engine):
    class Uncapturable:
        """Waits for the stream, as some of TensorRT's layers do, which ends a capture."""

        def __init__(self, context):
            self.context = context

        def __getattr__(self, name):
            return getattr(self.context, name)

        def execute_async_v3(self, stream):
            driver._library().cuStreamSynchronize(ctypes.c_void_p(stream))
            return self.context.execute_async_v3(stream)

    engine._session.context = Uncapturable(engine._session.context)
    for seed in range(WARM_RUNS + 3):
        check(engine(conv_inputs(1, seed)), conv_inputs(1, seed))
        assert not engine.replaying


def test_calls_on_the_callers_streams_are_ordered(engine):
    calls = [conv_inputs(2, seed) for seed in range(8)]
    on_gpu = [upload(engine, inputs) for inputs in calls[:4]]
    with new_stream() as one, new_stream() as other:
        streams = [one, SimpleNamespace(cuda_stream=other), 0, one] * 2
        results = [
            engine(inputs, stream=stream, on_device=True)
            for inputs, stream in zip(on_gpu + calls[4:], streams)
        ]
        assert results[1]["y"].__cuda_array_interface__["stream"] == other
        for outputs, inputs in reversed(list(zip(results, calls))):
            check(outputs, inputs)


def test_one_engines_unfinished_output_feeds_another(engine):
    inputs = conv_inputs(2)
    on_gpu = upload(engine, inputs)
    with new_stream() as stream, Engine(engine.path) as second:
        middle = engine(on_gpu, stream=stream)["y"]
        outputs = second(middle, on_gpu["offset"])
        check(outputs, {**inputs, "x": convolve(**inputs)})


def test_outputs_whose_shape_depends_on_the_values(engine_of):
    with Engine(engine_of("nonzero")) as engine:
        for share in (0.1, 0.9, 0.5, 0.5, 0.5):
            x = np.random.default_rng(1).random((2, 50)) < share
            assert np.array_equal(engine(x)["y"], np.nonzero(x))
            assert engine.profile({"x": x}, runs=1)


def test_several_threads_share_an_engine(engine):
    def work(seed):
        inputs = conv_inputs(1 + seed % 4, seed)
        check(engine(upload(engine, inputs) if seed % 3 else inputs), inputs)
        return driver.current_context()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(40))) == {0}
        pool.submit(engine.close).result()


def test_another_context_stays_current(engine_of):
    path, inputs, context = engine_of("conv"), conv_inputs(), ctypes.c_void_p()
    driver.call("cuCtxCreate_v2", ctypes.byref(context), 0, 0)
    try:
        with Engine(path) as engine:
            for _ in range(WARM_RUNS + 2):
                assert driver.current_context() == context.value
                check(engine(inputs), inputs)
        assert driver.current_context() == context.value
    finally:
        driver.call("cuCtxDestroy_v2", context)


def test_a_context_set_behind_pycudas_back_stays_current(engine_of):
    """As when torch is used after pycuda.autoinit."""
    path, inputs, context = engine_of("conv"), conv_inputs(), ctypes.c_void_p()
    cuda = memory.gpu(0).cuda
    memory.gpu(0)._context.push()
    driver.call("cuCtxCreate_v2", ctypes.byref(context), 0, 0)
    try:
        with Engine(path) as engine:
            check(engine(inputs), inputs)
        assert driver.current_context() == context.value
    finally:
        driver.call("cuCtxDestroy_v2", context)
        cuda.Context.pop()


def run_on_the_second_gpu(path):
    inputs = conv_inputs()
    with driver.primary_context(0), Engine(path, 0) as first, Engine(path, 1) as second:
        before = driver.current_context()
        check(second(inputs), inputs)
        check(second(upload(second, inputs)), inputs)
        with pytest.raises(InputError, match="is on GPU 0; the engine is on GPU 1"):
            second(upload(first, inputs))
        assert driver.current_context() == before


@pytest.mark.skipif(driver.device_count() < 2, reason="needs two GPUs")
def test_two_gpus(real_engine):
    run_on_the_second_gpu(real_engine("conv"))


def test_two_fake_gpus(fake_engine, fake_gpu):
    fake_gpu.gpus = 2
    run_on_the_second_gpu(fake_engine("conv"))
    with pytest.raises(InputError, match="no GPU 2: this machine has 2"):
        Engine(fake_engine("conv"), 2)


def test_a_steady_loop_allocates_nothing(fake_engine, fake_gpu):
    with Engine(fake_engine("conv")) as engine:
        calls = [conv_inputs(1), conv_inputs(4), upload(engine, conv_inputs(3))]
        counts = []
        for _ in range(4):
            for inputs in calls:
                engine(inputs)
            counts.append(fake_gpu.allocation_count)
    assert len(set(counts)) == 1


@pytest.mark.parametrize(("mapped", "buffers"), [(True, 3), (None, 5), (False, 6)])
def test_what_is_mapped_needs_no_second_copy(fake_engine, fake_gpu, mapped, buffers):
    """By default the output alone: a plugin reads both inputs many times."""
    fake_gpu.integrated = True
    with Engine(fake_engine("conv"), mapped=mapped) as engine:
        check(engine(conv_inputs()), conv_inputs())
        assert len(fake_gpu.allocations) == buffers


def test_a_plugins_error_is_raised_even_if_tensorrt_reports_success(fake_engine):
    def fail(stream):
        backend._record("trt_deform: y_node: no plan fits\nUse block size 128.")
        return True

    with Engine(fake_engine("conv")) as engine:
        engine._session.context.execute_async_v3 = fail
        with pytest.raises(EngineError, match="y_node: no plan fits") as caught:
            engine(conv_inputs())
    assert caught.value.remedy == "Use block size 128."


@pytest.mark.parametrize(("on_gpu", "kind"), [(True, "GPU"), (False, "pinned host")])
def test_a_buffer_that_does_not_fit_is_named_and_smaller_calls_go_on(
    fake_engine, fake_gpu, on_gpu, kind
):
    with Engine(fake_engine("conv"), mapped=True) as engine:
        large = upload(engine, conv_inputs(4)) if on_gpu else conv_inputs(4)
        fake_gpu.largest_allocation = 3000
        with pytest.raises(ResourceError, match=f"out of {kind} memory while allocating 3,840"):
            engine(large)
        check(engine(conv_inputs()), conv_inputs())


def test_no_memory_for_an_output_whose_shape_depends_on_the_values(fake_engine, fake_gpu):
    with Engine(fake_engine("nonzero")) as engine:
        fake_gpu.largest_allocation = 400
        with pytest.raises(EngineError, match="out of GPU memory while allocating 800"):
            engine(np.ones((2, 50)))
        assert engine(np.eye(2, 50))["y"].tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("[defaultAllocator.cpp::allocate::20] Cuda Runtime (out of memory)", "GPU is out of"),
        ("Error Code 2: OutOfMemory (no further information)", "GPU is out of memory"),
        ("std::bad_alloc", "this machine is out of memory"),
        (MemoryError(), "out of host memory"),
    ],
)
@pytest.mark.parametrize("step", ["__init__", "create_execution_context", "execute_async_v3"])
def test_tensorrt_out_of_memory_is_not_blamed_on_the_engine(
    fake_engine, monkeypatch, step, failure, message
):
    def fail(*arguments):
        del arguments  # TensorRT's own methods leave no frame that holds the context
        if isinstance(failure, MemoryError):
            raise MemoryError
        backend._record(failure)
        if step == "__init__":
            raise ValueError  # the fake then logs that the plan's size is wrong

    owner = fake_tensorrt.Context if step == "execute_async_v3" else fake_tensorrt.Engine
    monkeypatch.setattr(owner, step, fail)
    with pytest.raises(EngineError, match=message) as caught, Engine(fake_engine("conv")) as engine:
        engine(conv_inputs())
    assert isinstance(caught.value, ResourceError)
    assert caught.value.remedy == driver.FREE_MEMORY


@pytest.mark.gpu
def test_a_real_allocation_that_is_too_large(real_engine):
    with Engine(real_engine("conv")) as engine:
        with pytest.raises(ResourceError, match="out of GPU memory"):
            memory.Buffer(memory.gpu(0), 1 << 42)
        check(engine(conv_inputs()), conv_inputs())
