"""A line on stderr that shows a build is alive, and Ctrl-C during one."""

from __future__ import annotations

import signal
import sys
import threading
import time
from typing import TYPE_CHECKING

from trt_deform.library import backend

if TYPE_CHECKING:
    from types import ModuleType

    import tensorrt

_TERMINAL_SECONDS, _LOG_SECONDS = 1, 15


class Progress:
    """Wraps a call into TensorRT's builder, which may take many minutes."""

    def __init__(self, title: str, shown: bool) -> None:
        self._title, self._shown = title, shown
        self._terminal = sys.stderr.isatty()
        self._steps = ""
        self._interrupted = False
        self._done = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def monitor(self, trt: ModuleType) -> tensorrt.IProgressMonitor:
        """For TensorRT 10 and later."""
        progress = self
        phases: dict[str, int] = {}

        class Monitor(trt.IProgressMonitor):  # type: ignore[name-defined]
            def phase_start(self, name: str, _: str | None, steps: int) -> None:
                phases[name] = steps

            def step_complete(self, name: str, step: int) -> bool:
                progress._steps = f", {name.lower()[:32]} {step + 1}/{phases.get(name, '?')}"
                return not progress._interrupted

            def phase_finish(self, name: str) -> None:
                phases.pop(name, None)

        return Monitor()

    def __enter__(self) -> Progress:
        self._start, self._timed = time.monotonic(), backend.timed()
        self._print("started")
        self._ticker.start()
        # A KeyboardInterrupt would be raised inside the logger, where TensorRT swallows it.
        self._catching = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._catching:
            signal.signal(signal.SIGINT, self._interrupt)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._catching:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        self._done.set()
        self._ticker.join()
        outcome = "stopped after" if failure or self._interrupted else "done in"
        self._print(f"{outcome} {time.monotonic() - self._start:.0f} s", last=True)
        if self._interrupted:
            raise KeyboardInterrupt from None

    def _interrupt(self, *_: object) -> None:
        self._interrupted = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        self._print("stopping; press Ctrl-C again to quit at once", last=True)

    def _tick(self) -> None:
        while not self._done.wait(_TERMINAL_SECONDS if self._terminal else _LOG_SECONDS):
            # TensorRT 8 has no monitor, and its log does not tell how much is left.
            timed = backend.timed() - self._timed
            steps = self._steps or f", {timed} kinds of kernel timed" * bool(timed)
            self._print(f"{time.monotonic() - self._start:.0f} s{steps}")

    def _print(self, state: str, last: bool = False) -> None:
        if self._shown:
            start, end = ("\r\x1b[K", "\n" * last) if self._terminal else ("", "\n")
            print(f"{start}{self._title}: {state}", end=end, file=sys.stderr, flush=True)
