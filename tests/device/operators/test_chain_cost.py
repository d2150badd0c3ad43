"""The cost rule takes the layers that wait on launches, and leaves the large products."""

import pytest

from benchmarks import chain_workloads as layers
from trt_deform.operators.chain import Chain
from trt_deform.operators.chain_cost import speedup


@pytest.mark.parametrize(
    ("make", "settings", "rows", "pays"),
    [
        (layers.decoder, {}, 300, True),
        (layers.offsets, {}, 900, True),
        (layers.backbone, {"width": 64}, 56 * 56, True),
        (layers.backbone, {"width": 256}, 14 * 14, True),
        (layers.encoder, {}, 22223, False),  # TensorRT's products run nearer to the peak
        (layers.backbone, {"width": 512}, 7 * 7, False),  # each SM would read all of the weights
        (layers.values, {}, 8400, False),  # nothing stays on the chip
    ],
)
def test_a_chain_pays_where_it_saves_launches_or_bytes(make, settings, rows, pays):
    chain = Chain.of(make((1, 1), **settings).attributes)
    assert (speedup(chain, rows) > 1) == pays
