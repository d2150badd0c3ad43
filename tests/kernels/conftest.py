from functools import partial

import pytest

from benchmarks.gpu import GpuNode
from trt_deform.library import native
from trt_deform.system import driver

from . import emulation


@pytest.fixture(scope="session")
def library():
    return native.load_library(tensorrt=False)


@pytest.fixture(scope="session")
def gpu(library):
    """The library, with the first GPU's context current."""
    with driver.primary_context(0):
        yield library


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def node_of(request):
    """Makes a node of a frame or decoding case, on the GPU and also with its kernels on the CPU."""
    kind = GpuNode if request.param == "gpu" else emulation.EmulatedNode
    return partial(kind, request.getfixturevalue(request.param))
