"""Sizes that are known only at run time, as polynomials in the graph's dynamic axes."""

from __future__ import annotations

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Iterable, Mapping, Tuple, Union

_Product = Tuple[str, ...]

#: Starts the name of a size that nothing is known about. It may be zero, as after NonZero.
UNKNOWN = "?"
#: The batch times the area of a pyramid of eight levels has 64 symbols.
_MAX_SYMBOLS = 128
_MAX_NAME = 512


@dataclass(frozen=True)
class Size:
    """A sum of products of symbols, none of which is negative. Equal objects are equal sizes."""

    terms: tuple[tuple[_Product, int], ...]

    def __add__(self, other: Dim) -> Dim:
        total = Counter(_terms(self))
        total.update(_terms(other))
        return _from_terms(total)

    def __mul__(self, other: Dim) -> Dim:
        total: Counter[_Product] = Counter()
        for left, a in self.terms:
            for right, b in _terms(other).items():
                total[tuple(sorted(left + right))] += a * b
        return _from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return self * -1 + other

    def __str__(self) -> str:
        return "+".join("*".join([str(n)] * (n != 1 or not p) + list(p)) for p, n in self.terms)


Dim = Union[int, Size]


def is_unknown(dim: Dim) -> bool:
    return UNKNOWN in str(dim)


def is_too_complex(dim: Dim) -> bool:
    """Whether it is better taken as unknown, since each step from it would cost more."""
    terms = dim.terms if isinstance(dim, Size) else ()
    return sum(len(symbols) for symbols, _ in terms) > _MAX_SYMBOLS


def symbol(name: str) -> Size:
    if len(name) > _MAX_NAME:  # A quotient's name holds those of its parts.
        name = UNKNOWN * (UNKNOWN in name) + hashlib.sha256(name.encode()).hexdigest()
    return Size((((name,), 1),))


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def never_negative(dim: Dim) -> bool:
    return all(factor >= 0 for factor in _terms(dim).values())


def quotient(dividend: Dim, divisor: Dim) -> Dim:
    """The floor of one size over another; a new symbol where the division is not exact."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    result: Dim = 0
    rest = dividend
    low, factor = _leading(divisor)
    while rest != 0:
        high, count = _leading(rest)
        if count % factor or Counter(low) - Counter(high):
            return symbol(f"({dividend})//({divisor})")
        step = _from_terms({tuple((Counter(high) - Counter(low)).elements()): count // factor})
        result, rest = result + step, rest - step * divisor
    return result


def _terms(dim: Dim) -> dict[_Product, int]:
    return dict(dim.terms) if isinstance(dim, Size) else {(): int(dim)}


def _leading(dim: Dim) -> tuple[_Product, int]:
    return max(_terms(dim).items(), key=lambda term: (len(term[0]), term[0]))


def _from_terms(terms: Mapping[_Product, int]) -> Dim:
    kept = {symbols: factor for symbols, factor in terms.items() if factor}
    return Size(tuple(sorted(kept.items()))) if any(kept) else kept.get((), 0)
