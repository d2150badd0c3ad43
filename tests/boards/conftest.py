import pytest

from trt_deform.system import toolchain

from .machine import Machine
from .shell import Shell


@pytest.fixture
def machine(tmp_path, monkeypatch):
    yield Machine(tmp_path, monkeypatch)
    toolchain.import_tensorrt.cache_clear()


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)
