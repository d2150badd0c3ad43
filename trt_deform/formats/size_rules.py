"""The sizes that a model's dynamic axes may take, where its graph is not right for all.

`export` stores them in the ONNX file's metadata. `build` copies them to the engine's side file,
and to the engine's own name, so that an engine which travels alone still has them.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Dict, Mapping, Sequence

from trt_deform.errors import EngineError, InputError

from . import onnx_file

KEY = "trt_deform.size_rules"
VERSION = 1
#: No axis is longer, since no tensor has more elements.
LONGEST = 2**31 - 1
_MAX_NAME = 4095  # TensorRT's limit, in bytes


@dataclass(frozen=True)
class Rule:
    """An axis takes the multiples of `multiple_of` from `least` to `most`."""

    multiple_of: int = 1
    least: int = 0
    most: int = LONGEST

    def __post_init__(self) -> None:
        if any(type(number) is not int for number in asdict(self).values()):
            raise ValueError("sizes must be whole numbers")
        if self.multiple_of < 1 or self.least < 0 or self.most > LONGEST:
            raise ValueError(f"sizes must be from 1 to {LONGEST:,}")
        if self.smallest > self.largest:
            raise ValueError(f"no size is {self}")

    @property
    def smallest(self) -> int:
        return -(-max(self.least, 1) // self.multiple_of) * self.multiple_of

    @property
    def largest(self) -> int:
        return self.most // self.multiple_of * self.multiple_of

    def allows(self, size: int) -> bool:
        return self.least <= size <= self.most and not size % self.multiple_of

    def fitted(self, size: int) -> int:
        """The next size that is allowed, or else the largest."""
        size = -(-size // self.multiple_of) * self.multiple_of
        return min(max(size, self.smallest), self.largest)

    def __str__(self) -> str:
        parts = [f"a multiple of {self.multiple_of}"] * (self.multiple_of > 1)
        parts += [f"at least {self.least}"] * (self.least > 1 or self == Rule(least=1))
        parts += [f"at most {self.most}"] * (self.most < LONGEST)
        return " and ".join(parts) or "any size"


#: For each input that has any, the rule of each axis that has one.
Rules = Dict[str, Dict[int, Rule]]


def allow(rules: Mapping[int, Rule], shape: Sequence[int]) -> bool:
    """A shape of too few axes is left to the check of ranks."""
    return all(rule.allows(shape[axis]) for axis, rule in rules.items() if axis < len(shape))


def fitted(rules: Mapping[int, Rule], shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(rules[i].fitted(size) if i in rules else size for i, size in enumerate(shape))


def describe(rules: Mapping[int, Rule]) -> str:
    return ", and ".join(f"axis {axis} is {rule}" for axis, rule in sorted(rules.items()))


def check(name: str, rules: Mapping[int, Rule], shape: Sequence[int]) -> None:
    """Refuse a shape of the input `name` at which the graph may be wrong."""
    if not allow(rules, shape):
        given, near = ("x".join(map(str, each)) for each in (shape, fitted(rules, shape)))
        raise InputError(
            f"The input {name!r} cannot be {given}: the model was exported only for shapes whose "
            f"{describe(rules)}.",
            f"Use such a shape, as {near} is, or export the model again for other sizes.",
        )


def to_dict(rules: Rules) -> dict[str, Any]:
    """Empty if there is no rule."""
    inputs = {
        name: {str(axis): asdict(rule) for axis, rule in axes.items()}
        for name, axes in rules.items()
    }
    return {"version": VERSION, "inputs": inputs} if inputs else {}


def to_json(rules: Rules) -> str:
    return json.dumps(to_dict(rules))


def parse(stored: str | Mapping[str, Any] | None, source: object) -> Rules:
    """From what `to_json` or `to_dict` gave, if anything. `source` is named in an error."""
    try:
        entries = json.loads(stored) if isinstance(stored, str) else stored
        if not entries:
            return {}
        if entries["version"] != VERSION:
            raise ValueError(f"they have version {entries['version']!r}, and this reads {VERSION}")
        rules = {
            name: {int(axis): Rule(**rule) for axis, rule in axes.items()}
            for name, axes in entries["inputs"].items()
        }
        if any(axis < 0 for axes in rules.values() for axis in axes):
            raise ValueError("an axis is negative")
        return rules
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(
            f"Cannot read the rules for input sizes in {source}: {error}.",
            "Upgrade trt-deform, or export and build the model again.",
        ) from error


def read(onnx_path: Path) -> Rules:
    return parse(onnx_file.metadata(onnx_path).get(KEY), onnx_path)


def network_name(rules: Rules) -> str:
    """A name for TensorRT's network, which the engine keeps. If too long, it only tells of them."""
    name = f"{KEY}={to_json(rules)}"
    return name if len(name) <= _MAX_NAME else KEY


def of_engine(name: str, recorded: Mapping[str, Any] | None, path: Path) -> Rules:
    """From the engine's own name, or else from its side file."""
    if name == KEY and not recorded:
        raise EngineError(
            f"The engine {path} takes only some sizes, and the side file that lists them is gone.",
            f"Copy {path.name}.json along with it, or build it again.",
        )
    key, _, stored = name.partition("=")
    return parse(stored if stored and key == KEY else recorded, path)
