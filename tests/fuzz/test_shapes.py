"""Shapes as they are typed on the command line."""

from hypothesis import given
from hypothesis import strategies as st

from trt_deform.formats import shapes

from .damage import mistyped
from .harness import examples, read_or_refused

DECLARED = {"x": (-1, 3, -1, -1), "onnx::Add_0": (-1, 4)}
VALID = ["1x3x8x8", "x:1x3x640x640,onnx::Add_0:2,4", "'x': 1,3,8,8", "ids:1x16:int64, x:1×3"]
SLIPS = [*"xX×,:;*-. '\"[(=0²٣\n", "9" * 18, "9" * 5000, "x9" * 400, ":float", "x:"]
texts = mistyped(st.sampled_from(VALID), SLIPS) | st.text("x,:01 a", max_size=12) | st.text()


@examples(200)
@given(texts)
def test_mistyped_shapes_are_read_or_refused(text):
    if typed := read_or_refused(shapes.parse_typed, text):
        assert typed[0] and all(shape and min(shape) >= 0 for shape in typed[0].values())
        assert typed[1].keys() <= typed[0].keys()
    for name, shape in (read_or_refused(shapes.resolved, text, DECLARED) or {}).items():
        assert len(shape) == len(DECLARED[name]) and min(shape) > 0


sizes = st.sampled_from([0, 1, 3, 3, 4, 8, 640, 10**18 - 1])
options = st.dictionaries(
    st.sampled_from(["", "y", *DECLARED]), st.lists(sizes, min_size=1, max_size=5).map(tuple)
) | st.fixed_dictionaries(
    {"x": st.tuples(sizes, st.just(3), sizes, sizes), "": st.tuples(sizes, st.just(4))}
)


@examples(60)
@given(options, options, options)
def test_three_options_give_an_ordered_range_or_are_refused(tmp_path, low, usual, high):
    bounds = shapes.Bounds(low, usual, high)
    if ranges := read_or_refused(shapes.profile, tmp_path / "m.onnx", DECLARED, bounds):
        assert ranges.keys() == DECLARED.keys()
        assert all(a <= b <= c for each in ranges.values() for a, b, c in zip(*each))


names = st.lists(st.text("abx_./019", min_size=1, max_size=4), min_size=1, max_size=2)
dimensions = st.lists(st.integers(0, 10**18 - 1), min_size=1, max_size=5).map(tuple)
inputs = st.tuples(dimensions, st.sampled_from([None, *shapes.TYPES]))


@examples(60)
@given(
    st.dictionaries(names.map("::".join), inputs, min_size=1, max_size=3),
    st.sampled_from("xX×,"),
    st.sampled_from([",", ", "]),
)
def test_shapes_are_read_as_they_were_typed(given_inputs, times, comma):
    text = comma.join(
        f"{name}:{times.join(map(str, shape))}{f':{kind}' if kind else ''}"
        for name, (shape, kind) in given_inputs.items()
    )
    found, types = shapes.parse_typed(text)
    assert {name: (shape, types.get(name)) for name, shape in found.items()} == given_inputs
