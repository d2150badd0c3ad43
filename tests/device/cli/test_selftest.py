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

#: Those that compute in integers, or only copy.
EXACT = {*nodes.INT8, nodes.FLATTEN_MAPS, nodes.GATHER_ROWS}
CASES = [(op, dtype) for op in nodes.DEFAULTS for dtype in selftest.TOLERANCES]


@pytest.mark.gpu
def test_the_doctor_passes_on_a_gpu(capsys):
    code = doctor.main(as_json=True)
    checks = json.loads(capsys.readouterr().out)["checks"]
    for op, dtype in CASES:
        assert checks[op]["status"] == "ok", checks
        error = checks[op]["facts"][dtype]
        assert error == 0 if op in EXACT else 0 < error <= selftest.TOLERANCES[dtype]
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
        if tensor.format == abi.CHW32:
            planes = flat.reshape(n, -1, h, w, 32).transpose(0, 1, 4, 2, 3)
            return planes.reshape(n, -1, h, w)[:, :c]
        return flat.reshape(n, h, w, -(-c // 8) * 8)[..., :c].transpose(0, 3, 1, 2)

    def launch(wrong, _, tensors, outputs, addresses, workspace):
        inputs = list(map(view, tensors, addresses))
        results = reference.compute(op, inputs, attributes)
        for index, address in enumerate(addresses[len(inputs) :]):
            result = (results[index] if outputs[1:] else results) * (-1 if index == wrong else 1)
            if op == nodes.CONV_INT8:
                planes = result.reshape(2, -1, 32, *result.shape[2:]).transpose(0, 1, 3, 4, 2)
                memory[address].view(np.int8)[:] = planes.ravel()
            else:
                view(outputs[index], address)[...] = result

    attributes = nodes.spec_of(op).self_test(dtype)[0]
    for wrong in range(library.create(op, attributes).output_count):
        monkeypatch.setattr(abi.Op, "run", lambda *given, wrong=wrong: launch(wrong, *given))
        assert selftest.measure(library, op, dtype, 0) == pytest.approx(2, abs=1e-3)
    monkeypatch.setattr(abi.Op, "run", lambda *_: None)
    unset = selftest.measure(library, op, dtype, 0)
    assert unset >= 1 if op in nodes.INT8 else np.isnan(unset)
    assert not memory


@pytest.mark.parametrize("dtype", selftest.TOLERANCES)
@pytest.mark.parametrize("op", [nodes.FRAME, nodes.DECODE])
@pytest.mark.usefixtures("memory")
def test_the_kernels_that_run_on_the_cpu_pass_with_room_to_spare(emulated, op, dtype):
    assert 0 < selftest.measure(emulated, op, dtype, 0) < selftest.TOLERANCES[dtype] / 3
