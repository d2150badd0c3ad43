"""The doctor's launches: for real on a GPU, and their bookkeeping on a made-up driver."""

import contextlib
import ctypes
import json

import numpy as np
import pytest

from trt_deform import reference
from trt_deform.cli import doctor, selftest
from trt_deform.library import abi, native
from trt_deform.operators import nodes
from trt_deform.system import driver

CASES = [(op, dtype) for op in nodes.DEFAULTS for dtype in selftest.TOLERANCES]


@pytest.mark.gpu
def test_the_doctor_passes_on_a_gpu(capsys):
    code = doctor.main(as_json=True)
    checks = json.loads(capsys.readouterr().out)["checks"]
    for op, dtype in CASES:
        assert checks[op]["status"] == "ok", checks
        assert 0 < checks[op]["facts"][dtype] <= selftest.TOLERANCES[dtype]
    assert driver.device().arch in checks["plugin library"]["facts"]["archs"]
    assert code == 0, checks


@pytest.fixture(scope="module")
def library():
    return native.load_library(tensorrt=False)


@pytest.fixture
def memory(monkeypatch):
    """Host memory in the GPU's place: the live allocations, by address."""
    blocks = {}

    def allocate(address, size):
        block = np.empty(size.value, np.uint8)
        address._obj.value = block.ctypes.data
        blocks[block.ctypes.data] = block

    def copy(to, source, size):
        ctypes.memmove(to.value, source.value, size.value)

    functions = {
        "cuMemAlloc_v2": allocate,
        "cuMemFree_v2": lambda address: blocks.pop(address.value),
        "cuMemcpyHtoD_v2": copy,
        "cuMemcpyDtoH_v2": copy,
        "cuStreamSynchronize": lambda _: None,
    }
    monkeypatch.setattr(driver, "call", lambda name, *arguments: functions[name](*arguments))
    monkeypatch.setattr(driver, "primary_context", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(abi.Library, "check_device", lambda _: None)
    return blocks


@pytest.mark.parametrize(("op", "dtype"), CASES)
def test_the_error_of_a_launch_is_measured(library, memory, monkeypatch, op, dtype):
    def view(tensor, address):
        flat = memory[address].view(abi.DTYPES[tensor.type])
        if tensor.format == abi.LINEAR:
            return flat.reshape(tensor.shape)
        n, c, h, w = tensor.shape
        return flat.reshape(n, h, w, -(-c // 8) * 8)[..., :c].transpose(0, 3, 1, 2)

    def launch(self, tensors, data, output, _):
        inputs = list(map(view, tensors, data))
        result = reference.compute(op, inputs, nodes.spec_of(op).self_test(dtype)[0])
        view(self.output(tensors), output)[...] = 1.25 * result

    monkeypatch.setattr(abi.Op, "enqueue", launch)
    assert selftest.measure(library, op, dtype, 0) == pytest.approx(0.25, abs=1e-3)
    monkeypatch.setattr(abi.Op, "enqueue", lambda *_: None)
    assert np.isnan(selftest.measure(library, op, dtype, 0))
    assert not memory
