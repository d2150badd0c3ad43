"""Options of standard ops that TensorRT's parser takes without a word, and gets wrong.

`export` and `rewrite` work around or refuse them for their target. These checks are for a file
from elsewhere, or for a later target than the TensorRT at hand.
"""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping, NamedTuple

from .float_types import Node

_EVERY = 99


class _Misreading(NamedTuple):
    ops: str
    #: Completes "Op with …".
    feature: str
    test: Callable[[Mapping[str, Any]], object]
    #: The first major version that reads it rightly, or refuses it itself.
    fixed: int


def _sums_too_early(attributes: Mapping[str, Any]) -> bool:
    """The parser sums over each label that the first two inputs share."""
    inputs, _, output = str(attributes.get("equation")).partition("->")
    terms = [set(filter(str.isalpha, term)) for term in inputs.split(",")]
    return len(terms) > 2 and bool(terms[0] & terms[1] & set(output).union(*terms[2:]))


def _other_than(name: str, usual: object) -> Callable[[Mapping[str, Any]], bool]:
    return lambda attributes: bool(attributes.get(name, usual) != usual)


_MISREADINGS = (
    _Misreading("ScatterElements ScatterND", "a reduction", _other_than("reduction", "none"), 10),
    _Misreading("Shape", "start or end", lambda a: a.get("start") or "end" in a, 10),
    _Misreading("Resize", "antialias", _other_than("antialias", 0), 10),
    _Misreading("Resize", "axes", lambda a: "axes" in a, 10),
    _Misreading(
        "Resize", "an aspect policy", _other_than("keep_aspect_ratio_policy", "stretch"), 10
    ),
    _Misreading("ConvTranspose", "output_shape", lambda a: "output_shape" in a, _EVERY),
    _Misreading("Einsum", "three or more inputs", _sums_too_early, _EVERY),
    _Misreading("GRU LSTM RNN", "layout=1", _other_than("layout", 0), _EVERY),
)


def of(node: Node, major: int) -> Iterator[str]:
    """What this major version of TensorRT would get wrong in a node, in words."""
    for each in _MISREADINGS:
        if major < each.fixed and node.op in each.ops.split() and each.test(node.attributes):
            yield f"{node.op} with {each.feature} (node {node.name!r})"
