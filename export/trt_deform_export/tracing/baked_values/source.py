"""Which lines of a model's source only check or report, and which look sizes up in a table."""

from __future__ import annotations

import ast
import inspect
import linecache
import re
from functools import lru_cache
from types import FrameType
from typing import Iterator, Sequence

_REPORTER = re.compile(r"check(?!point)|assert|^print$|^warn|^(debug|info|error)$", re.IGNORECASE)
_LOGGER = re.compile(r"^get\w*logger$", re.IGNORECASE)
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef)


def only_checks(frame: FrameType, assignments: bool) -> bool:
    """Whether the frame is at an assertion, a message, or the test of an `if` that only raises.

    With `assignments`, a variable that is read only in such places counts too.
    """
    checks, feeding = _lines(_text(frame))
    place = frame.f_code.co_name, frame.f_lineno
    return place in checks or (assignments and place in feeding)


def guards_a_write(frame: FrameType) -> bool:
    """Whether the frame is at the test of an `if` that changes something in place, and goes on."""
    return frame.f_lineno in _guards(_text(frame))


def _text(frame: FrameType) -> str:
    return "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))


def _nodes(text: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(text)))
    except SyntaxError:  # edited since it was imported
        return []


@lru_cache(maxsize=64)
def _guards(text: str) -> set[int]:
    def writes(node: ast.AST) -> bool:
        stores = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        in_place = isinstance(node, ast.Attribute) and re.fullmatch(r"\w*[^_]_", node.attr)
        return bool(stores or in_place or isinstance(node, ast.AugAssign))

    return {
        line
        for node in _nodes(text)
        if isinstance(node, ast.If) and not (_raises(node.body) or _raises(node.orelse))
        if any(map(writes, ast.walk(node)))
        for line in _span(node.test)
    }


def looks_up(frame: FrameType) -> bool:
    """Whether the frame's line names a set or dict with numbers for keys, which is no cache."""
    for node in _tables(_text(frame)).get(frame.f_lineno, ()):
        if isinstance(node, (ast.Set, ast.Dict)):
            return True
        first, *rest = _dotted(node)
        table = {**frame.f_globals, **frame.f_locals}.get(first)
        for name in rest:
            table = inspect.getattr_static(table, name, None)
        keys = table if isinstance(table, (set, frozenset, dict)) else ()
        if any(isinstance(key, (int, tuple)) for key in keys):
            return True
    return False


@lru_cache(maxsize=64)
def _tables(text: str) -> dict[int, list[ast.expr]]:
    """By line, what is searched by `in`, `[]` or `get`, unless the file also stores into it."""
    searched: list[tuple[ast.expr, ast.expr]] = []
    caches = []
    for node in _nodes(text):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.In, ast.NotIn)):
            searched.append((node, node.comparators[0]))
        elif isinstance(node, (ast.Subscript, ast.Attribute)):
            method = getattr(node, "attr", None)
            if method in ("add", "setdefault") or (not method and type(node.ctx) is ast.Store):
                caches.append(_dotted(node.value))
            elif method in (None, "get"):
                searched.append((node, node.value))
    found: dict[int, list[ast.expr]] = {}
    for node, table in searched:
        names = _dotted(table)
        if isinstance(table, (ast.Set, ast.Dict)) or (names and names not in caches):
            for line in _span(node):
                found.setdefault(line, []).append(table)
    return found


def _dotted(node: ast.expr) -> list[str]:
    """The names in `a.b.c`; nothing for any other expression."""
    if isinstance(node, ast.Attribute) and (before := _dotted(node.value)):
        return [*before, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


@lru_cache(maxsize=64)
def _lines(text: str) -> tuple[set[tuple[str, int]], set[tuple[str, int]]]:
    """The checks, and the assignments that feed only them, by function name and line."""
    checks: set[tuple[str, int]] = set()
    feeding: set[tuple[str, int]] = set()
    for function in _nodes(text):
        if not isinstance(function, ast.FunctionDef):
            continue
        lines: set[int] = set()
        statements = list(_statements(function))
        for node in statements:
            if _is_inert(node):
                lines.update(_span(node))
            elif isinstance(node, ast.If) and (_raises(node.body) or _raises(node.orelse)):
                lines.update(_span(node.test))
        for node in statements:  # a check whose failure is caught is a branch
            if isinstance(node, ast.Try) and not all(_raises(each.body) for each in node.handlers):
                lines -= {line for part in node.body for line in _span(part)}
        names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
        read = {n.id for n in names if isinstance(n.ctx, ast.Load) and n.lineno not in lines}
        for node in statements:
            if isinstance(node, ast.Assign) and all(
                isinstance(target, ast.Name) and target.id not in read for target in node.targets
            ):
                feeding.update((function.name, line) for line in _span(node))
        checks.update((function.name, line) for line in lines)
    return checks, feeding


def _statements(parent: ast.AST) -> Iterator[ast.stmt]:
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, (ast.expr, *_SCOPES)):
            if isinstance(node, ast.stmt):
                yield node
            yield from _statements(node)


def _span(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _raises(block: Sequence[ast.stmt]) -> bool:
    """Whether every path through the block ends in an exception."""
    leaves = (ast.Return, ast.Break, ast.Continue)
    if not block or any(isinstance(node, leaves) for part in block for node in ast.walk(part)):
        return False
    last = block[-1]
    if isinstance(last, ast.Assert):
        return isinstance(last.test, ast.Constant) and not last.test.value
    return isinstance(last, ast.Raise)


def _is_inert(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return all(_raises(part) or all(map(_is_inert, part)) for part in (node.body, node.orelse))
    if isinstance(node, ast.For):
        return all(map(_is_inert, node.body + node.orelse))
    if isinstance(node, (ast.Expr, ast.Assign)) and isinstance(node.value, ast.Call):
        called = node.value.func
        pattern = _REPORTER if isinstance(node, ast.Expr) else _LOGGER
        return bool(pattern.search(getattr(called, "attr", None) or getattr(called, "id", "")))
    return isinstance(node, (ast.Assert, ast.Raise, ast.Pass))
