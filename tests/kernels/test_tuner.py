import numpy as np
import pytest

from benchmarks.gpu import GpuNode, worst_error
from trt_deform import PluginError
from trt_deform.operators import nodes

from . import cases
from .test_numerics import int8_references

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", range(30, 36))
@pytest.mark.parametrize("name", cases.EVERY_OPERATOR)
def test_winner_is_shared_by_clones_and_stored(gpu, name, seed):
    case = cases.EVERY_OPERATOR[name]("float16", seed)
    node, before = GpuNode(gpu, case), gpu.tuning_count()
    clone = node.op.clone()
    node.tune()
    clone.configure(node.tensors, node.tensors, node.tensors)
    stored = clone.stored_fields()
    assert np.array_equal(stored["stored_choice"], node.op.stored_fields()["stored_choice"])

    gpu.take_loaded()
    node.op = gpu.create(case.op, stored, building=False)
    node.tune()
    (report,) = gpu.take_loaded()
    assert report["tuned"]
    assert (report["kernel"], report["block_size"]) in {
        (plan.kernel, plan.block_size) for plan in node.plans()
    }
    if case.op in nodes.INT8:
        assert abs(node.run() - int8_references(case)(report["kernel"])).max() <= 1
    else:
        node.run()
        assert worst_error(node.read_all(), case.expected_all()) <= 1e-3
    assert gpu.tuning_count() == before + 1


def test_an_unaligned_input_is_refused(gpu):
    node = GpuNode(gpu, cases.conv("float16"))
    node.inputs[0].address += 2
    with pytest.raises(PluginError, match="multiple of 16 bytes"):
        node.run()
