"""What each operator states about itself. Everything else in Python knows operators by this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Mapping, NamedTuple, Protocol, Sequence, Tuple, TypeVar, Union

import numpy as np

from .attributes import Attribute, AttributeValue, mode
from .limits import BLOCK_MODES, BLOCK_SIZES, MAX_BATCH, NodeError, within
from .shapes import Extent, InputShapes, check_elements

FP32, INT32, REAL = ("float32",), ("int32",), ("float32", "float16")
#: An output's size along an axis: a number, or an input's role and its axis or several merged.
OutputAxis = Union[int, Tuple[str, Union[int, slice]]]

_Self = TypeVar("_Self", bound="Operator")
_Item = TypeVar("_Item")
_Size = TypeVar("_Size", bound="Factor")


class Factor(Protocol):
    """A size: an integer, or a symbol of torch's or of the graph passes'."""

    def __mul__(self, other: Any, /) -> Any: ...


class InputSpec(NamedTuple):
    role: str
    types: tuple[str, ...] = REAL
    #: The role of an earlier input whose type it must have.
    like: str = ""
    #: Whether it holds positions on a whole map, so that all that leads to it needs FP32.
    is_coordinate: bool = False
    #: Whether it may be left out although the attributes allow it. Only the last input can.
    is_optional: bool = False


class OutputSpec(NamedTuple):
    axes: Sequence[OutputAxis]
    #: Empty for that of the first input.
    dtype: str = ""


@dataclass(frozen=True)
class Operator(ABC):
    """A subclass is an operator's spec, with its attributes as fields; `of` makes an instance.

    The first input's first axis is the batch.
    """

    #: The node's op type, which is also the plugin's name.
    op: ClassVar[str]
    #: The output's axis that tracing must know as a number, for the layers after it.
    channel_axis: ClassVar[int] = -1
    #: False for one that only stands in for standard ops, and has no call in PyTorch.
    is_deformable: ClassVar[bool] = True
    most_batch: ClassVar[int] = MAX_BATCH

    block_size: int = mode(max(BLOCK_SIZES), least=min(BLOCK_MODES.values()))

    @abstractmethod
    def inputs(self) -> list[InputSpec]:
        """In the node's order."""

    @abstractmethod
    def outputs(self) -> list[OutputSpec]: ...

    @abstractmethod
    def check_shapes(self, shapes: InputShapes) -> None:
        """Raise NodeError unless the shapes agree with each other and with the attributes."""

    @abstractmethod
    def reference(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray | tuple[np.ndarray, ...]:
        """The output, or several, for checked float64 inputs, written for clarity."""

    @classmethod
    @abstractmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        """Attributes and small inputs, of shapes that take the tuned kernel."""

    def check_attributes(self) -> None:  # noqa: B027
        """Raise NodeError if attributes that are each in range do not go together."""

    @classmethod
    def attributes(cls) -> dict[str, Attribute]:
        return {field.name: field.metadata["spec"] for field in fields(cls)}

    @classmethod
    def defaults(cls) -> dict[str, AttributeValue]:
        return {name: attribute.default for name, attribute in cls.attributes().items()}

    @classmethod
    def of(cls: type[_Self], attributes: Mapping[str, object]) -> _Self:
        """From a node's attributes, which it checks. Those of other names are ignored."""
        values = {
            name: attribute.read(name, attributes.get(name, ()))
            for name, attribute in cls.attributes().items()
        }
        operator = cls(**values)  # type: ignore[arg-type]  # each has its default's type
        if operator.block_size > 0 and operator.block_size not in BLOCK_SIZES:
            raise NodeError(f"block_size must be one of {BLOCK_SIZES}, got {operator.block_size}")
        operator.check_attributes()
        return operator

    @classmethod
    def coordinates(cls, attributes: Mapping[str, object]) -> tuple[str, ...]:
        """The roles of the inputs that must be computed in FP32."""
        return tuple(each.role for each in cls.of(attributes).inputs() if each.is_coordinate)

    def by_role(self, given: Sequence[_Item]) -> dict[str, _Item]:
        """Something for each of a node's inputs, such as its array or its shape."""
        inputs = self.inputs()
        roles = [each.role for each in inputs]
        if not len(inputs) - inputs[-1].is_optional <= len(given) <= len(inputs):
            raise NodeError(f"its inputs must be {', '.join(roles)}; got {len(given)}")
        return dict(zip(roles, given))

    def check(self, shapes: Sequence[Sequence[Factor | None] | None]) -> None:
        """Raise NodeError if the plugin would refuse these inputs whatever their unknown sizes."""
        # Symbols are not even compared: that would tie down the dynamic axes of torch's exporter.
        known: list[list[Extent] | None] = [
            None if shape is None else [n if isinstance(n, int) else None for n in shape]
            for shape in shapes
        ]
        ranked = {role: shape for role, shape in self.by_role(known).items() if shape is not None}
        self.check_shapes(InputShapes(ranked))
        within("the batch size", known[0][0] if known[0] else None, self.most_batch, least=0)
        results = [("the output", shape) for shape in self.output_shapes(known)]
        for name, shape in [*ranked.items(), *results]:
            check_elements(name, shape)

    def output_shapes(
        self, shapes: Sequence[Sequence[_Size | None] | None]
    ) -> list[list[_Size | int | None]]:
        """In the inputs' own numbers or symbols; None for a size that they do not tell."""
        by_role = self.by_role(shapes)

        def size_of(rule: OutputAxis) -> _Size | int | None:
            if isinstance(rule, int):
                return rule
            shape, axes = by_role[rule[0]] or (), rule[1]
            merged = range(axes.start, axes.stop) if isinstance(axes, slice) else [axes]
            size, *others = (shape[axis] if axis < len(shape) else None for axis in merged)
            for other in others:
                size = None if size is None or other is None else size * other
            return size

        return [[size_of(rule) for rule in output.axes] for output in self.outputs()]

    def required_types(self, types: Mapping[str, str]) -> dict[str, str]:
        """By role, the type of each input that is not free to keep the one that it has."""
        first, *others = (each for each in self.inputs() if each.role in types)
        required = {first.role: "float32"} if first.types == FP32 else {}
        for each in others:
            if len(each.types) == 1:
                required[each.role] = each.types[0]
            elif each.like == first.role:
                required[each.role] = types[first.role]
            elif each.like and types[each.like] != types[each.role]:
                required[each.like] = required[each.role] = "float32"
        return required
