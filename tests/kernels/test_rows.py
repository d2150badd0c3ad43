"""The copies that make rows, with their kernels compiled for the CPU. A copy must be exact."""

import numpy as np
import pytest

from benchmarks.workloads import Workload

from . import cases, emulation


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    return emulation.compile_library(tmp_path_factory.mktemp("rows"), operators=["rows"])


def results(library, case):
    for hwc8 in (True, False):
        node = emulation.AlignedNode(library, case, hwc8)
        yield from map(node.run, node.plans(orin=True)[:2])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("seed", range(8))
def test_maps_are_flattened(emulated, dtype, seed):
    case = cases.random_flatten_maps(dtype, seed)
    rows = [np.moveaxis(x, 1, 3).reshape(len(x), -1, x.shape[1]) for x in case.inputs]
    for result in [case.expected(), *results(emulated, case)]:
        assert np.array_equal(result, np.concatenate(rows, 1))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_rows_are_gathered(emulated, dtype, shared, seed):
    x, rows = (case := cases.random_gather_rows(dtype, seed)).inputs
    x = x[:1] if shared else x
    wanted = [x[image % len(x)].take(own, 0, mode="clip") for image, own in enumerate(rows)]
    for result in results(emulated, Workload(case.op, [x, rows], {})):
        assert np.array_equal(result, wanted)
