"""What each thread must undo, such as a pushed context or a held lock, wherever Ctrl-C strikes.

Python raises KeyboardInterrupt between any two bytecodes, so `with` and `finally` alone can miss
a step. Here a step and its entry in the log are made within one call of C code, and a function
that is `guarded` undoes whatever is left in the log when it ends.
"""

from __future__ import annotations

import functools
import threading
from operator import methodcaller
from typing import Any, Callable, TypeVar, cast

#: It must be a function of C, or a `partial` of one: Python code could be interrupted halfway.
Step = Callable[[], Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_call = methodcaller("__call__")


class _Log(threading.local):
    def __init__(self) -> None:
        self.steps: list[Step] = []


_log = _Log()


def do(step: Step, reverse: Step) -> Any:
    """Take a step and return its result. Unless it raises, `reverse` is logged."""
    result, _ = map(_call, (step, functools.partial(_log.steps.append, reverse)))
    return result


def last() -> Any:
    """Undo the latest step, and return the result of its reverse."""
    steps = _log.steps
    _, result = map(_call, (steps.pop, steps[-1]))
    return result


def forget() -> None:
    """Drop the latest step, whose result says that it failed."""
    _log.steps.pop()


def guarded(function: _Function) -> _Function:
    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> object:
        steps = _log.steps
        depth = len(steps)
        try:
            return function(*args, **kwargs)
        finally:
            while len(steps) > depth:
                last()

    return cast("_Function", wrapper)


class Holding:
    """A lock, for `with` inside a `guarded` function."""

    def __init__(self, lock: threading.Lock) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        do(self._lock.acquire, self._lock.release)

    def __exit__(self, *_: object) -> None:
        last()
