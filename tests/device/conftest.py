import functools
import gc

import pytest

from tests.device import fake_tensorrt
from tests.device.machine import Machine
from tests.device.models import MODELS, conv_inputs
from trt_deform import build_engine
from trt_deform.formats import examples
from trt_deform.system import toolchain


def _build(folder, name):
    model = MODELS[name]
    onnx = model.write(folder / f"{name}.onnx")
    if model.plugin_outputs:
        cases = [model.case(conv_inputs(batch, seed=batch)) for batch in (2, 3, 9)]
        examples.save(onnx, examples.Examples(cases))
    batch = getattr(model, "batch", None)
    return build_engine(
        onnx, shapes=model.shapes, batch=batch, block_size="default", progress=False
    )


@pytest.fixture
def fake_gpu(monkeypatch):
    """The fakes, with a check for leaks afterwards."""
    fake = fake_tensorrt.install(monkeypatch)
    yield fake
    gc.collect(1)
    if fake.allocations:
        gc.collect()
    assert not (fake.allocations or fake.graphs or fake.events or fake.stack)
    assert not fake.execution_contexts


@pytest.fixture
def fake_engine(fake_gpu, tmp_path):
    """A function from a test model's name to its engine file, for the fakes."""
    return functools.partial(_build, tmp_path)


@pytest.fixture(scope="session")
def real_engine(tmp_path_factory):
    """The same for the GPU. Each is built once, so tests must leave the files as they are."""
    return functools.lru_cache(maxsize=None)(
        lambda name: _build(tmp_path_factory.mktemp(name), name)
    )


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def engine_of(request):
    """Runs a test twice: on the fakes, and on the GPU."""
    return request.getfixturevalue(f"{request.param}_engine")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    yield Machine(tmp_path, monkeypatch)
    toolchain.import_tensorrt.cache_clear()
