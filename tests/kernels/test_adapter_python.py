"""The IPluginV3 adapter in Python passes several outputs on to the kernels."""

import pytest

from benchmarks.gpu import worst_error
from tests.device.library import test_plugin_v3_gpu as adapter

from . import detector_cases

trt = adapter.trt


@pytest.mark.parametrize("name", detector_cases.RANDOM)
def test_enqueue_writes_every_output(trt, node_of, name):
    case = detector_cases.RANDOM[name]("float16", 3)
    node = node_of(case, hwc8=False)
    node.poison()
    plugin, descs, size = adapter.build_and_reload(
        trt, case.op, case.inputs, node.read_all(), case.attributes, node.op.library
    )
    assert size == node.workspace.size
    addresses = ([buffer.address for buffer in side] for side in (node.inputs, node.outputs))
    plugin.enqueue(*descs, *addresses, node.workspace.address, 0)
    assert worst_error(node.read_all(), case.expected_all()) <= 1e-3
