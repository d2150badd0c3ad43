"""Runs that were queued and not waited for, and the buffers that they use.

A run is followed by an event, never by its stream, which the caller may destroy.
"""

from __future__ import annotations

from contextlib import suppress

from trt_deform.system import driver

from .lifetime import Guard


class Timeline:
    """One engine's runs. Each starts after the one before, whatever their streams."""

    def __init__(self, guard: Guard) -> None:
        self.spare: list[int] = []
        events: list[int] = []
        self._events = events

        def destroy() -> None:
            with suppress(driver.DriverError):
                for event in events:
                    driver.destroy_event(event)

        guard.adopt(self, destroy)

    def event(self) -> int:
        """An event that no fence holds."""
        if self.spare:
            return self.spare.pop()
        self._events.append(driver.create_event())
        return self._events[-1]


class Fence:
    """The end of one run, which was queued on the stream `handle`."""

    __slots__ = ("event", "handle", "timeline")

    def __init__(self, timeline: Timeline, event: int, handle: int) -> None:
        self.timeline, self.event, self.handle = timeline, event, handle
        driver.record(event, handle)

    def __del__(self) -> None:
        if hasattr(self, "event"):  # Ctrl-C may have cut `__init__` short
            self.timeline.spare.append(self.event)


class Uses:
    """The runs that may still be writing or reading one buffer."""

    __slots__ = ("readers", "stream", "writer")

    def __init__(self) -> None:
        self.writer: Fence | None = None
        self.stream: object = None  # the writer's, as given: an object keeps its handle valid
        self.readers: dict[Timeline, Fence] = {}

    def fences(self) -> list[Fence]:
        writer, readers = self.writer, list(self.readers.values())
        return [writer, *readers] if writer else readers

    def before_write(self, stream: int, own: Timeline) -> None:
        """Hold `stream` for the runs of other engines than the one whose timeline is `own`."""
        writer = self.writer
        if self.readers or (writer and writer.timeline is not own):
            for fence in self.fences():
                if fence.timeline is not own:
                    driver.wait(stream, fence.event)

    def written(self, fence: Fence | None, stream: object = None) -> None:
        """By a run that waited for all earlier uses. None stands for one that has finished."""
        self.writer, self.stream = fence, stream if fence else None
        self.readers.clear()
