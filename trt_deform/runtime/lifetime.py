"""When CUDA may be used: not in a forked child, and not by other threads once Python is exiting."""

from __future__ import annotations

import atexit
import ctypes
import os
import time
import weakref
from functools import partial
from threading import get_ident
from typing import Callable

from trt_deform.errors import EngineError
from trt_deform.system import driver, undo

#: How long an exit waits for other threads' calls. Only a stuck GPU should take this long.
EXIT_SECONDS = 30

_guards: list[Guard] = []


class Guard:
    """Inside `with`, a GPU's primary context is current, and an exit waits for the thread.

    It also frees what belongs to that GPU. weakref.finalize cannot: it runs in a forked child,
    and at exit while daemon threads still use what it frees.
    """

    def __init__(self, context: driver.PrimaryContext, keep: object) -> None:
        """`keep` is never destroyed in a forked child or during an exit."""
        self._context, self._keep = context, keep
        self._inside: list[int] = []  # a thread for each `with` that is open
        self._owned: dict[weakref.ref, Callable[[], None]] = {}
        self._due_at_exit: set[weakref.ref] = set()
        self._exiting_thread: int | None = None
        self._forked = self.abandoned = False
        _guards.append(self)

    def check_process(self) -> None:
        if self._forked:
            raise EngineError(
                "This process was forked from one that had loaded an engine, and CUDA does not "
                "survive a fork.",
                driver.USE_SPAWN,
            )

    def _admit(self) -> bool:
        # Signing in comes first, so that either the exit sees this thread or this thread sees it.
        thread = get_ident()
        undo.do(partial(self._inside.append, thread), partial(self._inside.remove, thread))
        if self._exiting_thread in (None, thread) or self._inside.count(thread) > 1:
            return True
        undo.last()
        return False

    def __enter__(self) -> None:
        self.check_process()
        if not self._admit():
            raise SystemExit  # which ends a thread without a traceback
        try:
            self._context.__enter__()
        except driver.DriverError:
            undo.last()
            raise

    def __exit__(self, *_: object) -> None:
        self._context.__exit__()
        undo.last()

    def adopt(self, owner: object, free: Callable[[], None], at_exit: bool = False) -> weakref.ref:
        """Call `free` once, when `owner` is collected or the returned key is released."""
        key = weakref.ref(owner, self.release)
        self._owned[key] = free
        if at_exit:
            self._due_at_exit.add(key)
        return key

    def holds(self, key: weakref.ref) -> bool:
        return key in self._owned

    def release(self, key: weakref.ref) -> None:
        if not self.abandoned and key in self._owned:
            self._free(key)

    @undo.guarded
    def _free(self, key: weakref.ref) -> None:
        if not self._admit():
            return
        with self._context:
            self._due_at_exit.discard(key)
            self._owned.pop(key, lambda: None)()
        undo.last()

    def _abandon(self) -> None:
        """Leave the rest to the system: TensorRT's and pycuda's destructors would call CUDA."""
        self.abandoned = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def after_fork(self) -> None:
        self._forked = True
        self._abandon()

    def before_exit(self) -> None:
        if self.abandoned:
            return
        self._exiting_thread = own = get_ident()
        deadline = time.monotonic() + EXIT_SECONDS
        try:
            while set(self._inside) - {own}:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.001)
            for key in list(self._due_at_exit):
                self.release(key)
        finally:
            self._abandon()


def _each(step: Callable[[Guard], None]) -> None:
    for guard in _guards:
        step(guard)


# At import, so that the exit handlers that a program registers afterwards can still run engines.
atexit.register(_each, Guard.before_exit)
os.register_at_fork(after_in_child=lambda: _each(Guard.after_fork))
