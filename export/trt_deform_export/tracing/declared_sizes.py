"""`multiple_of` and `size_range`: how users narrow the sizes that dynamic axes take."""

from __future__ import annotations

import operator
import re
import shlex
from dataclasses import dataclass, replace
from typing import Any, Iterator, Mapping, Optional, Sequence, Tuple, Union

from torch import Tensor

from trt_deform.errors import InputError
from trt_deform.formats.size_rules import LONGEST, Rule

from .dynamic_axes import Axes, AxisRules, Domain

_Bounds = Tuple[Optional[int], Optional[int]]
#: One value for every dynamic axis but the first, or values by input, or by input and axis, or
#: the command line's texts.
MultipleOf = Union[int, Mapping[str, Union[int, Mapping[int, int]]], str, Sequence[str], None]
SizeRange = Union[
    _Bounds, Mapping[str, Union[_Bounds, Mapping[int, _Bounds]]], str, Sequence[str], None
]
#: An input or None for all, an axis or None for all but the first, and what is said of it.
_Entry = Tuple[Optional[str], Optional[int], Any]

_FORMS = {
    "multiple_of": 'Write multiple_of=32 or multiple_of={"x": {2: 32, 3: 32}}; on the command '
    "line, --multiple-of 32 or --multiple-of x:2,3=32.",
    "size_range": 'Write size_range=(64, 2048) or size_range={"x": {0: (1, 8)}}, with None for an '
    "open end; on the command line, --size-range 64..2048 or --size-range x:0=1..8.",
}
_PLACE = re.compile(r"(?:(.+):)?(-?\d{1,3}(?:,-?\d{1,3})*)|(.*)")


@dataclass(frozen=True)
class Narrowing:
    """The two options, as the user gave them."""

    multiple_of: MultipleOf = None
    size_range: SizeRange = None

    def rules(self, axes: Axes, inputs: Mapping[str, Tensor]) -> AxisRules:
        """An entry for one axis goes before one for its input, and that before one for all."""
        rules: AxisRules = {}
        for option in _FORMS:
            given = getattr(self, option)
            try:
                entries = sorted(_entries(given), key=lambda e: (e[1] is not None, bool(e[0])))
                for name, axis, value in entries:
                    for label in _labels(option, name, axis, axes, inputs):
                        rules[label] = replace(rules.get(label, Rule()), **_fields(option, value))
            except (ValueError, TypeError) as error:
                cause = f"Cannot use {given!r} as {option}: {error}."
                raise InputError(cause, _FORMS[option]) from None
        return {label: rule for label, rule in rules.items() if rule != Rule()}


def admit(domain: Domain, inputs: Mapping[str, Tensor], example: str) -> None:
    """Refuse an example that the rules do not allow."""
    for name, each in domain.declared.items():
        for axis, rule in each.items():
            if not rule.allows(size := inputs[name].shape[axis]):
                raise InputError(
                    f"In {example}, axis {axis} of {name} has the size {size}, but it is declared "
                    f"to be {rule}.",
                    f"Give an example of such a size, as {rule.fitted(size)} is, or change "
                    "multiple_of or size_range.",
                )


def as_options(domain: Domain) -> str:
    """The options that declare its rules, for Python and for the command line."""
    places = [(n, a, rule) for n, each in domain.declared.items() for a, rule in each.items()]
    multiples = {(n, a): rule.multiple_of for n, a, rule in places if rule.multiple_of > 1}
    ranges = {
        (n, a): (max(rule.least, 1), rule.most if rule.most < LONGEST else None)
        for n, a, rule in places
        if rule.least > 1 or rule.most < LONGEST
    }
    python, words = [], []
    options: Sequence[Mapping[tuple[str, int], object]] = multiples, ranges
    for option, values in zip(_FORMS, options):
        nested: dict[str, dict[int, object]] = {}
        for (name, axis), value in values.items():
            nested.setdefault(name, {})[axis] = value
            text = f"{value[0]}..{value[1] or ''}" if isinstance(value, tuple) else value
            words += [f"--{option.replace('_', '-')}", f"{name}:{axis}={text}"]
        python += [f"{option}={nested!r}"] if nested else []
    return f"{', '.join(python)} ({shlex.join(words)})"


def _entries(given: Any) -> Iterator[_Entry]:
    texts = [given] if isinstance(given, str) else given
    if isinstance(texts, (list, tuple)) and all(isinstance(text, str) for text in texts):
        for text in texts:
            place, _, value = re.sub(r"\s*([,:=])\s*", r"\1", text.strip()).rpartition("=")
            match = _PLACE.fullmatch(place)
            if not match:
                raise ValueError("it has a line break")
            for axis in map(int, match[2].split(",")) if match[2] else [None]:
                yield match[1] or match[3] or None, axis, value
    elif isinstance(given, Mapping):
        for name, each in given.items():
            if isinstance(each, Mapping):
                yield from ((name, operator.index(axis), value) for axis, value in each.items())
            else:
                yield name, None, each
    elif given is not None:
        yield None, None, given


def _fields(option: str, value: Any) -> dict[str, int]:
    def number(item: Any) -> int:
        if isinstance(item, str) and not item.strip().isdecimal():
            raise ValueError(f"{item!r} is not a size")
        return int(item) if isinstance(item, str) else operator.index(item)

    if option == "multiple_of":
        return {"multiple_of": number(value)}
    bounds = value.split("..") if isinstance(value, str) else value
    if not isinstance(bounds, Sequence) or len(bounds) != 2:
        raise ValueError("a range has a least and a greatest size")
    least, most = (None if bound in (None, "") else number(bound) for bound in bounds)
    return {"least": least or 0, "most": LONGEST if most is None else most}


def _labels(
    option: str, name: str | None, axis: int | None, axes: Axes, inputs: Mapping[str, Tensor]
) -> list[str]:
    if name is not None and name not in inputs:
        raise InputError(f"{option} names {name!r}, but the inputs are {list(inputs)}.")
    labels = [
        label
        for each in ([name] if name else axes)
        for index, label in axes.get(each, {}).items()
        if (index > 0 if axis is None else axis in (index, index - inputs[each].dim()))
    ]
    if not labels:
        which = "no axis after the first" if axis is None else f"no axis {axis}"
        raise InputError(
            f"{option} narrows dynamic axes, but {which} of {name or 'any input'} is dynamic.",
            f"Name an axis that is in dynamic_axes, or leave {option} out. {_FORMS[option]}",
        )
    return labels
