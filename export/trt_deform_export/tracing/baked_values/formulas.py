"""The arithmetic that Python did on a trace's sizes, in a form that can be done again on others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Hashable, Iterator, Mapping, Sequence, Union

import numpy as np

#: A longer formula is not kept.
_MAX_TERMS = 200
_OPERATORS: Mapping[str, np.ufunc] = {
    name: function
    for names, function in (
        ("add", np.add),
        ("sub", np.subtract),
        ("mul", np.multiply),
        ("div truediv", np.true_divide),
        ("floordiv floor_divide", np.floor_divide),
        ("mod remainder", np.mod),
        ("pow", np.power),
        ("neg", np.negative),
        ("abs", np.absolute),
        ("sqrt", np.sqrt),
        ("maximum", np.maximum),
        ("minimum", np.minimum),
        ("ceil", np.ceil),
        ("floor", np.floor),
        ("round", np.rint),
        ("trunc int long", np.trunc),
        ("float double clone detach reshape", np.positive),
        ("eq", np.equal),
        ("ne", np.not_equal),
        ("lt", np.less),
        ("le", np.less_equal),
        ("gt", np.greater),
        ("ge", np.greater_equal),
    )
    for name in names.split()
}


@dataclass(frozen=True)
class Size:
    """A size that Python read from a tensor."""

    key: Hashable


@dataclass(frozen=True)
class Operation:
    function: np.ufunc
    operands: tuple[Formula, ...]


Formula = Union[Size, Operation, float]


def applied(operator: str, operands: Sequence[Formula | None]) -> Formula | None:
    """None for what cannot be done again. `operator` is torch's or Python's, as "rsub" is."""
    if operator not in _OPERATORS and operator[:1] in ("r", "i"):
        operator, operands = operator[1:], operands[:: -1 if operator[0] == "r" else 1]
    if (function := _OPERATORS.get(operator)) is None:
        return None
    if function is np.positive:
        return operands[0]
    known = tuple(operand for operand in operands if operand is not None)
    if not len(known) == len(operands) == function.nin:
        return None
    result = Operation(function, known)
    return result if sum(1 for _ in terms(result)) <= _MAX_TERMS else None


def terms(formula: Formula) -> Iterator[Formula]:
    yield formula
    for operand in formula.operands if isinstance(formula, Operation) else ():
        yield from terms(operand)


def rekeyed(formula: Formula, key: Callable[[Size], Hashable]) -> Formula:
    if isinstance(formula, Operation):
        return Operation(formula.function, tuple(rekeyed(each, key) for each in formula.operands))
    return Size(key(formula)) if isinstance(formula, Size) else formula


def evaluate(formula: Formula, sizes: Mapping[Size, np.ndarray]) -> np.ndarray:
    """In FP64, as Python computes."""
    if not isinstance(formula, Operation):
        return np.asarray(sizes[formula] if isinstance(formula, Size) else formula, float)
    with np.errstate(all="ignore"):
        result = formula.function(*(evaluate(operand, sizes) for operand in formula.operands))
    return np.asarray(result, float)
