import pytest

from trt_deform.library import native
from trt_deform.system import driver


@pytest.fixture(scope="session")
def library():
    return native.load_library(tensorrt=False)


@pytest.fixture(scope="session")
def gpu(library):
    """The library, with the first GPU's context current."""
    with driver.primary_context(0):
        yield library
