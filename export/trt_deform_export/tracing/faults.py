"""What is known to be wrong with a graph, and the error that keeps it from being written."""

from __future__ import annotations

import json
import os
import shlex
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Collection, Sequence, Union

from trt_deform.errors import ExportError, InputError

from . import declared_sizes
from .baked_values import decisions, findings
from .baked_values.findings import BakedValue
from .baked_values.traced_numbers import Line
from .dynamic_axes import Domain
from .references import Reference, References, Role

_UNLOCATED = "The exporter baked in or mistranslated something that such inputs change."
#: The lines whose baked-in values the user vouches for, each as "net.py:12".
Accept = Union[str, Sequence[str], None]


@dataclass
class Faults:
    references: References
    #: The user's entries, each of which vouches for one line.
    accept: Sequence[str]
    #: The baked-in values that make it wrong for some of the inputs that it declares.
    reads: list[BakedValue] = field(default_factory=list)
    #: The made-up inputs at which it is wrong.
    wrong_at: list[Reference] = field(default_factory=list)
    #: Those of them that no baked-in value explains, each with how the graph differs.
    unexplained: dict[str, str] = field(default_factory=dict)

    def remain(self) -> bool:
        return bool(self.unexplained or self._not_accepted())

    def notes(self) -> list[str]:
        """One for each line with a baked-in value. Raises unless each entry names one such line."""
        lines = self._described(self.reads)
        names = ", ".join(_name_of(line, lines) for line in lines)
        known = f"Values are baked in at {names}."
        for entry in self.accept:
            count = len(_named_by(entry, lines))
            if count > 1:
                raise InputError(
                    f"accept names {entry}, which fits {count} files.",
                    f"Give more of the path. {known}",
                )
            if not count:
                raise InputError(
                    f"accept names {entry}, but no value is baked in there.",
                    known if lines else "Leave it out: the graph has no baked-in value.",
                )
        return [f"Accepted {text}" for text in lines.values()]

    def refusal(self) -> ExportError:
        reads = self._not_accepted()
        texts = [*self._described(reads).values()]
        texts += [f"{text.rstrip('. ')}. {_UNLOCATED}" for text in self.unexplained.values()]
        remedies = []
        if self.unexplained:
            remedies += ["Try the other exporter, or leave that axis out of dynamic_axes."]
            narrower = self._in_multiples()
        else:
            remedies += ["Compute with tensors there, as with torch.where in place of a branch."]
            known = list(dict.fromkeys(each.decision for each in reads if each.decision))
            all_known = all(each.decision for each in reads)
            narrower = decisions.narrowed(known, self.references.domain) if all_known else None
        if narrower:
            remedies.append(_advice(narrower, self.references))
        elif any(not each.read.origin.values for each in reads):
            remedies.append("Or make fewer axes dynamic, or give multiple_of or size_range.")
        if reads:
            lines = {each.line: None for each in self.reads}
            names = [_name_of(line, lines) for line in lines]
            words = shlex.join(word for name in names for word in ("--accept", name))
            remedies.append(
                "Or, if your inputs never give another result there, accept that: "
                f"accept={json.dumps(names, ensure_ascii=False)} ({words})"
            )
        cause = "\n  ".join(
            ["The graph would be wrong for some inputs, so it is not written.", *texts]
        )
        return ExportError(cause, "\n".join(remedies))

    def _described(self, reads: list[BakedValue]) -> dict[Line, str]:
        return findings.described(reads, [reference.label for reference in self.wrong_at])

    def _not_accepted(self) -> list[BakedValue]:
        lines = {each.line for each in self.reads}
        accepted = {line for entry in self.accept for line in _named_by(entry, lines)}
        return [each for each in self.reads if each.line not in accepted]

    def _in_multiples(self) -> Domain | None:
        """The coarsest stride that separates the sizes where the graph is right from the others."""
        references, domain = self.references, self.references.domain
        sides = {label for named in domain.axes.values() for axis, label in named.items() if axis}
        for unit in (32, 16, 8, 4, 2):
            narrower = domain.in_multiples(sides, unit)
            if narrower and all(
                narrower.allows(references.sizes(each.case)) != (each.label in self.unexplained)
                for each in references.all
                if each.role is Role.GIVEN or each.label in self.unexplained
            ):
                return narrower
        return None


def _advice(narrower: Domain, references: References) -> str:
    before = references.domain.declared
    fixed = [
        f"axis {axis} of {name}"
        for name, rules in narrower.declared.items()
        for axis, rule in rules.items()
        if rule.smallest == rule.largest and rule != before.get(name, {}).get(axis)
    ]
    if fixed:
        return f"Or leave {' and '.join(fixed)} out of dynamic_axes (--dynamic)."
    given = [each for each in references.all if each.role is Role.GIVEN]
    fits = all(narrower.allows(references.sizes(each.case)) for each in given)
    return (
        f"Or declare fewer sizes{'' if fits else ', and give examples of such sizes'}; the runner "
        f"then refuses the others: {declared_sizes.as_options(narrower)}"
    )


def accepted_entries(accept: Accept) -> list[str]:
    entries = [accept] if isinstance(accept, str) else accept or []
    if not isinstance(entries, (list, tuple, set)) or not all(isinstance(e, str) for e in entries):
        raise InputError(
            f"accept must be a list of lines, got {accept!r}.",
            'Name each as the error for a baked-in value does: accept=["net.py:12"].',
        )
    return [entry.strip().rstrip(":") for entry in entries]


def _named_by(entry: str, lines: Collection[Line]) -> list[Line]:
    """The lines with that number, in a file that has that path or whose path ends so."""
    file, _, number = entry.rpartition(":")
    numbered = [line for line in lines if file and str(line.number) == number.strip()]
    same = [line for line in numbered if os.path.realpath(line.file) == os.path.realpath(file)]
    end = PurePath(file).parts
    return same or [line for line in numbered if PurePath(line.file).parts[-len(end) :] == end]


def _name_of(line: Line, lines: Collection[Line]) -> str:
    """The shortest entry that names `line` alone among `lines`."""
    parts = PurePath(line.file).parts
    names = (f"{PurePath(*parts[-n:])}:{line.number}" for n in range(1, len(parts) + 1))
    return next((n for n in names if _named_by(n, lines) == [line]), f"{line.file}:{line.number}")
