"""Work grows with the graph. Calls are counted, since times vary; benchmarks.growth has those."""

import cProfile

import pytest

from benchmarks import growth
from tests.marks import slow


def calls(case, layers, folder):
    run = growth.work(case, layers, folder)
    with cProfile.Profile() as profile:
        run()
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    "name",
    [
        "attention-fp16",
        slow("dcnv2"),
        "dcnv2-lower",
        slow("outputs"),
        "size-chain",
        "readers",
        "fan",
    ],
)
def test_each_further_layer_costs_what_the_first_did(tmp_path, name):
    case = growth.CASES[name]
    calls(case, 1, tmp_path)  # imports and caches
    step = max(case.layers // 12, 2)
    few, more, many = (calls(case, step * times, tmp_path) for times in (1, 2, 5))
    assert many - more <= 3.15 * (more - few)
