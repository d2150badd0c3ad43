"""An operator's attributes: dataclass fields that carry their range."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Sequence, TypeVar, Union

import numpy as np

from .limits import LimitError, NodeError

AttributeValue = Union[int, float, str, Sequence[float]]
_Default = TypeVar("_Default", bound=AttributeValue)


@dataclass(frozen=True)
class Attribute:
    """The default also gives the type and the count; an empty one is a required list."""

    default: AttributeValue
    least: float
    most: float
    #: Whether the range lists modes. Otherwise a larger value has a meaning, but no kernel.
    is_mode: bool

    def read(self, name: str, given: object) -> AttributeValue:
        """What a file or a caller gave, in the default's type.

        As in TensorRT, a number is a list of one, and an empty list is no attribute.
        """
        given = given.tolist() if isinstance(given, (np.ndarray, np.generic)) else given
        listed = list(given) if isinstance(given, (list, tuple)) else [given]
        default = self.default
        real = any(
            isinstance(n, float) for n in (default if isinstance(default, tuple) else [default])
        )
        if not listed and default != ():
            return default
        count = (len(default) or len(listed) or 1) if isinstance(default, tuple) else 1
        kinds = (int, np.integer, float, np.floating) if real else (int, np.integer)
        numbers = [float(number) for number in listed if isinstance(number, kinds)]
        formed = len(numbers) == len(listed) == count
        if formed and all(self.least <= number <= self.most for number in numbers):
            if isinstance(default, tuple):
                return tuple(numbers if real else map(int, numbers))
            return numbers[0] if real else int(numbers[0])

        wanted = "a float" if real else "an integer"
        if isinstance(default, tuple):
            wanted = f"{len(default) or 'one or more'} {'floats' if real else 'integers'}"
        reason = f"{name} must be {wanted} from {self.least:g} to {self.most:g}, got {given!r}"
        meant = formed and all(abs(n) < np.inf if real else n >= self.least for n in numbers)
        raise LimitError(reason) if meant and not self.is_mode else NodeError(reason)


def attribute(default: _Default, least: float, most: float) -> _Default:
    return field(default=default, metadata={"spec": Attribute(default, least, most, False)})


def mode(most: int = 1, least: int = 0) -> int:
    """A choice, by default of no or yes, which is 0 unless it is given."""
    return field(default=0, metadata={"spec": Attribute(0, least, most, True)})
