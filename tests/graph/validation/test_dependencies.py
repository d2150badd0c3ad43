"""The choices behind each tensor, against their definition on random graphs."""

import random

import pytest
from onnx import helper

from trt_deform_export.graph.validation import choices
from trt_deform_export.graph.validation.choices import Dependencies


@pytest.mark.parametrize("seed", range(5))
def test_dependencies(seed):
    rng, nodes, behind = random.Random(seed), [], {"x": set()}
    for name in map(str, range(60)):
        op = rng.choice(["Add"] * 5 + ["TopK"] * 3 + ["NonZero", "Shape"])
        inputs = rng.choices(list(behind), k=2 if op == "Add" else 1)
        nodes.append(helper.make_node(op, inputs, [name]))
        own = {name} if op in ("TopK", "NonZero") else set()
        behind[name] = set() if op == "Shape" else own.union(*map(behind.get, inputs))
    model = helper.make_model(helper.make_graph(nodes, "g", [], []))
    choosers = choices.find(model, choices.RANKING)
    dependencies = Dependencies(model, choosers)
    assert dependencies.later == {name for name in choosers if len(behind[name]) > 1}
    for name, found in behind.items():
        earlier = {other for one in found for other in behind[one] - {one}}
        assert dependencies.last(name) == tuple(sorted(found - earlier))
        assert (name in dependencies.ragged) == any(
            choosers[one].op_type != "TopK" for one in found
        )
