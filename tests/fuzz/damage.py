"""Strategies that spoil a valid input as disks, transfers, typing and other tools do."""

from hypothesis import strategies as st


@st.composite
def _spliced(draw, valid, patches):
    """With a few places cut out, overwritten, inserted or repeated, or with its end cut off."""
    data, random = draw(valid), draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 3))):
        # Hypothesis's own integers would favour the start.
        at, patch = random.randint(0, len(data)), draw(patches)
        head, tail = data[:at], data[at:]
        overwritten = patch + tail[len(patch) :]
        others = [tail[len(patch) :], patch + tail, head[-len(patch) :] + tail, tail[:0]]
        data = head + random.choice([overwritten] * len(others) + others)
    return data


def damaged(valid):
    """Bytes from the strategy `valid`, after a bad disk or transfer."""
    patches = st.one_of(
        st.binary(min_size=1, max_size=1),
        st.binary(min_size=1, max_size=12),
        st.sampled_from([b"\0" * 4, b"\0" * 64, b"\xff" * 4, b"\xff" * 16]),
    )
    return _spliced(valid, patches)


def mistyped(valid, words):
    """Text from the strategy `valid`, with slips that are often among `words`."""
    return _spliced(valid, st.sampled_from(words) | st.text(min_size=1, max_size=3))


_ODD = [None, "", "7", "1.5", "nan", "a", -1, 0, 1e308, -1e308, 10**400, float("inf"), float("nan")]
_scalars = st.sampled_from(_ODD) | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
json_values = st.one_of(
    _scalars, st.lists(_scalars, max_size=4), st.sampled_from([{}, {"id": 1}, [[]], [{}]])
)


@st.composite
def misedited(draw, document):
    """A JSON document in which one value, at any depth, is missing or is another."""
    is_dict = isinstance(document, dict)
    members = dict(document if is_dict else enumerate(document))
    if not members:
        return draw(json_values)
    key = draw(st.sampled_from(list(members)))
    if isinstance(members[key], (dict, list)) and draw(st.integers(0, 4)):
        members[key] = draw(misedited(members[key]))
    elif draw(st.integers(0, 3)):
        members[key] = draw(json_values)
    else:
        del members[key]
    return members if is_dict else list(members.values())
