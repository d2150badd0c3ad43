"""The record of one traced run: the sizes that Python took, compared and read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Hashable, Tuple

from .formulas import Formula
from .traced_numbers import Line

#: A file, a line, and how many events it has had before in this run.
Key = Tuple[str, int, int]


@dataclass(frozen=True)
class Origin:
    """What a tensor derives from."""

    #: The values of an input.
    values: bool = False
    #: If not, these sizes and comparisons of sizes.
    events: frozenset[Key] = frozenset()
    #: The sizes on its way that values decided.
    counts: frozenset[int] = frozenset()
    #: Whether it may be negative at other sizes.
    signed: bool = False
    #: Whether a remainder is on its way, so that it comes back to zero as sizes grow.
    cyclic: bool = False
    #: How often it was rounded to FP32, where Python would have computed in FP64.
    roundings: int = 0
    #: For one number, how it was computed from sizes, if that is known.
    formula: Formula | None = None


@dataclass(frozen=True)
class Comparison:
    operator: str
    sides: tuple[float, float]
    origins: tuple[Origin, Origin]


@dataclass(frozen=True)
class Read:
    """Python turned a tensor into a number, a bool or an array, which the trace bakes in."""

    line: Line
    origin: Origin
    #: A bool for a branch, and a digest for an array.
    result: object
    #: Where in its function's bytecode it was made.
    instruction: int
    #: Whether it is a call's argument that the tracer wrote as a constant, or did not need.
    is_argument: bool = False

    @property
    def site(self) -> tuple[Line, int]:
        """One line may hold several tests."""
        return self.line, self.instruction

    @property
    def is_branch(self) -> bool:
        return isinstance(self.result, bool)


@dataclass
class Log:
    #: The sizes of all inputs, one after another.
    input_sizes: list[int] = field(default_factory=list)
    sizes: dict[Hashable, int] = field(default_factory=dict)
    comparisons: dict[Key, Comparison] = field(default_factory=dict)
    reads: dict[Key, Read] = field(default_factory=dict)
