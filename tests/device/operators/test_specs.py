"""The specs take exactly the nodes that the native library takes. No GPU is needed."""

import pickle
import random
from dataclasses import replace
from itertools import chain, product

import numpy as np
import pytest

from trt_deform import InputError, PluginError, reference
from trt_deform.library import abi, layouts, native
from trt_deform.operators import SPECS, nodes, spec_of
from trt_deform.operators.limits import LimitError, NodeError

from . import forms

every_op = pytest.mark.parametrize("op", SPECS)
WILD = [-1, 0, 1, 2, 3, 4, 32, 33, 64, 1024, 1025, 32768, 32769, 65535, 65536, 2**22, 2**31 - 1]


@pytest.fixture(scope="module")
def library():
    return native.load_library(tensorrt=False)


def by_python(op, attributes, shapes):
    """The outputs' shapes, or None for a node that is refused."""
    try:
        operator = spec_of(op).of(attributes)
        operator.check(shapes)
    except NodeError:
        return None
    return list(map(tuple, operator.output_shapes(shapes)))


def takes(layer, tensors, position, types):
    """Leaves the input with the first type and format that the layer takes, planar if it can."""
    for kind in product(types, (abi.LINEAR, abi.HWC8, abi.CHW32)):
        tensors[position].type, tensors[position].format = kind
        if layer.supports([*tensors, tensors[0]], len(tensors), position):
            return True
    return False


def by_library(library, op, attributes, shapes):
    try:
        layer = library.create(op, attributes)
        tensors = [abi.Tensor.of(shape) for shape in shapes]
        for position in range(len(tensors)):
            takes(layer, tensors, position, abi.TYPES.values())
        return [output.shape for output in layer.outputs(tensors)]
    except PluginError:
        return None


def edges(op):
    """Pairs of nodes: at a limit, and just beyond it."""
    limits = forms.LIMITS[op] + forms.COMMON_LIMITS
    for name, values in forms.choices(op).items():
        if isinstance(values, range):
            limits += [(0, -1, lambda n, name=name: {name: n})]
            limits += [
                (values[-1], +1, lambda n, name=name: {name: n, **forms.NEEDS.get(name, {})})
            ]
    return [[forms.node(op, **make(n)) for n in (last, last + step)] for last, step, make in limits]


def seeded(op, count):
    """Usual nodes and those at limits, with up to two things changed at random."""
    rng, choices, limits = random.Random(0), forms.choices(op), forms.LIMITS[op]
    for _ in range(count):
        settings = forms.consistent({name: rng.choice(values) for name, values in choices.items()})
        for last, _, make in rng.sample(limits + forms.COMMON_LIMITS, rng.choice([0, 0, 1, 2])):
            settings.update(make(last))
        attributes, shapes = forms.node(op, **settings)
        shapes = [list(shape) for shape in shapes]
        for _ in range(rng.randrange(3)):
            rng.choice([_change_attribute, _change_shape])(rng, attributes, shapes)
        yield attributes, shapes


def _change_attribute(rng, attributes, _):
    if not attributes:
        return
    name = rng.choice(sorted(attributes))
    values = np.ravel(attributes.pop(name)).tolist() or [1]
    wild = [rng.choice(WILD) if rng.random() < 0.6 else value for value in values]
    real = rng.choice([1.0, 1e7, float("nan"), float("-inf")])
    if rng.random() < 0.9:
        attributes[name] = rng.choice([wild, wild, wild[0], values[1:], [*values, 1], real])


def _change_shape(rng, _, shapes):
    shape, kind = rng.choice(shapes or [[]]), rng.random()
    if kind < 0.7 and shape:
        axis = rng.randrange(len(shape))
        shape[axis] = rng.choice([shape[axis] - 1, shape[axis] + 1, 1, rng.choice(WILD)])
    elif kind < 0.85:
        shape[:] = rng.choice([shape[:-1], [*shape, 1][: abi.MAX_RANK]])
    else:
        shapes[:] = rng.choice([shapes[:-1], [*shapes, list(shape)]])


def differences(op, judged):
    return [(node, theirs) for node, theirs in judged if by_python(op, *node) != theirs]


@pytest.fixture(scope="module")
def judged(library):
    """For each op, nodes with the library's answer: those at its edges, and then seeded ones."""
    return {
        op: [
            (node, by_library(library, op, *node))
            for node in [*(node for pair in edges(op) for node in pair), *seeded(op, 3000)]
        ]
        for op in SPECS
    }


@every_op
def test_the_library_has_each_limit_where_the_docs_say(library, op):
    for at, beyond in edges(op):
        assert by_library(library, op, *at) is not None, at
        assert by_library(library, op, *beyond) is None, beyond


@every_op
def test_python_and_the_library_take_the_same_nodes_and_give_the_same_shape(judged, op):
    assert 0.25 < np.mean([shape is not None for _, shape in judged[op]]) < 0.75
    assert differences(op, judged[op]) == []


@pytest.mark.parametrize("step", [-1, 1])
@pytest.mark.parametrize(
    ("op", "limit", "value"),
    [
        (nodes.CONV, "deform_conv.MAX_TAPS", 1024),
        (nodes.CONV, "deform_conv.MAX_CHANNELS", 32768),
        (nodes.CONV, "shapes.MAX_SIDE", 1 << 22),
        (nodes.AGGREGATE, "deform_aggregate.MAX_CHANNELS", 32768),
        (nodes.AGGREGATE, "deform_aggregate.DeformAggregate.most_batch", 65535),
        (nodes.ATTN, "deform_attn.MAX_LEVELS", 32),
        (nodes.ATTN, "deform_attn.MAX_POINTS", 1024),
        (nodes.ATTN, "deform_attn.MAX_PIXELS", 1 << 24),
        (nodes.FRAME, "frame.MAX_WORDS", 1 << 29),
        (nodes.FRAME, "frame.MAX_FRAME_SIDE", 16384),
        (nodes.DECODE, "decode.MAX_CHANNELS", 32768),
        (nodes.DECODE, "decode.MAX_SIDE", 1 << 22),
    ],
)
def test_a_limit_that_is_off_by_one_is_found(judged, monkeypatch, op, limit, value, step):
    monkeypatch.setattr(f"trt_deform.operators.{limit}", value + step)
    assert differences(op, judged[op][:200])


@every_op
def test_a_wrong_range_or_output_rule_is_found(judged, monkeypatch, op):
    spec, some = spec_of(op), judged[op][:200]
    attributes, outputs = spec.attributes(), spec.outputs
    for name, attribute in attributes.items():
        for change in ({"least": attribute.least + 1}, {"most": attribute.most - 1}):
            planted = {**attributes, name: replace(attribute, **change)}
            monkeypatch.setattr(spec, "attributes", lambda planted=planted: planted)
            # A word of filters has four channels, so no INT8 node has that many groups.
            # Nor has INT8 attention that many points.
            capped = (nodes.CONV_INT8, "groups"), (nodes.ATTN_INT8, "points")
            beyond_reach = (op, name) in capped and "most" in change
            assert beyond_reach or differences(op, some), (name, change)
    monkeypatch.undo()
    for wrong in range(len(outputs(spec.of(some[0][0][0])))):

        def planted_rules(self, wrong=wrong):
            rules = outputs(self)
            rules[wrong] = rules[wrong]._replace(axes=rules[wrong].axes[::-1])
            return rules

        monkeypatch.setattr(spec, "outputs", planted_rules)
        assert differences(op, some)


@every_op
def test_python_and_the_library_take_the_same_types(library, op):
    usual = {str(node): node for node in seeded(op, 60) if by_python(op, *node)}
    assert len(usual) > 10
    for attributes, shapes in usual.values():
        operator, layer = spec_of(op).of(attributes), library.create(op, attributes)
        for dtypes in product(abi.TYPES, repeat=len(shapes)):
            types = operator.by_role([dtype.name for dtype in dtypes])
            allowed = all(t in each.types for each, t in zip(operator.inputs(), types.values()))
            ours = allowed and operator.required_types(types).items() <= types.items()
            tensors = [abi.Tensor.of(s, abi.TYPES[dtype]) for s, dtype in zip(shapes, dtypes)]
            theirs = all(takes(layer, tensors, i, [t.type]) for i, t in enumerate(tensors))
            assert ours == theirs, (attributes, types)
            if ours:
                written = [abi.DTYPES[output.type] for output in layer.outputs(tensors)]
                assert written == [each.dtype or dtypes[0] for each in operator.outputs()]


@every_op
def test_unknown_sizes_never_refuse_a_right_node_or_give_a_wrong_shape(judged, op):
    rng = random.Random(0)
    for (attributes, shapes), expected in judged[op][:1000]:
        if expected is not None and all(0 not in shape for shape in shapes):
            hidden = [[rng.choice([n, n, None]) for n in shape] for shape in shapes]
            hidden[rng.randrange(len(hidden))] = None
            found = by_python(op, attributes, hidden)
            sizes = zip(chain(*found), chain(*expected))
            assert all(n in (None, want) for n, want in sizes), (attributes, hidden)


def test_what_is_known_of_a_shape_is_checked():
    conv = spec_of(nodes.CONV).of({})
    with pytest.raises(NodeError, match=r"offset must be \[\?, 18, \?, 9\], got \[\?, 18, 4, 8\]"):
        conv.check([(None, 8, None, 11), (None, 18, 4, 8), (4, 3, 3, 8)])
    with pytest.raises(LimitError, match="output channels must be at most 32768, got 40000"):
        conv.check([None, None, (40000, None, None, None)])


@every_op
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_self_test_is_a_node_that_the_library_takes(library, op, dtype):
    attributes, arrays = spec_of(op).self_test(dtype)
    layer, expected = library.create(op, attributes), reference.compute(op, arrays, attributes)
    expected = expected if isinstance(expected, tuple) else (expected,)
    outputs = layer.outputs(layouts.describe(layer, arrays))
    assert [output.shape for output in outputs] == [array.shape for array in expected]
    data = abi.DTYPES[outputs[0].type] if op == nodes.FRAME else arrays[0].dtype
    assert data == ("int8" if op in nodes.INT8 else dtype)
    assert dtype in [data, *(array.dtype for array in arrays)] and expected[0].std() > 0.1


def test_only_positions_on_a_whole_map_are_coordinates():
    attn = spec_of(nodes.ATTN)
    found = [attn.coordinates({"points": [4], "reference_mode": mode}) for mode in range(3)]
    assert found == [("locations",), ("reference",), ("reference",)]
    assert spec_of(nodes.CONV).coordinates({}) == spec_of(nodes.AGGREGATE).coordinates({}) == ()


def test_the_reference_refuses_an_unknown_op_and_a_wrong_node():
    attributes, arrays = spec_of(nodes.ATTN).self_test("float32")
    with pytest.raises(InputError, match=r"'TrtOther' is not an operator.*TrtDeformAttn"):
        reference.compute("TrtOther", arrays, attributes)
    with pytest.raises(InputError, match="its inputs must be value, shapes") as caught:
        reference.compute(nodes.ATTN, arrays[:3], attributes)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
