"""Filling a detector's batches from one file after another, while each file keeps its results."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Callable, Generator, Generic, Iterable, Iterator, TypeVar

from trt_deform.errors import Error

from .detections import Detections
from .detector import Detector
from .feeding import Prepared

if TYPE_CHECKING:
    from .feeding import FrameLike

_Item = TypeVar("_Item")


class ReadAhead(Generic[_Item]):
    """Reads `files`, each a series of items, up to a batch ahead of the results that are taken.

    `frame_of` gives an item's frame, and its name for an error. Close it to close the open file.
    """

    def __init__(
        self,
        detector: Detector,
        files: Iterable[Generator[_Item, None, None]],
        frame_of: Callable[[_Item], tuple[FrameLike, str]],
    ) -> None:
        self._detector, self._frame_of = detector, frame_of
        self._results = self._detected(files)

    def next_file(self) -> Iterator[tuple[_Item, Detections]]:
        """Its items with their detections, and then its error, if any. Take all of them."""
        while (result := next(self._results)) is not None:
            if isinstance(result, Error):
                raise result
            yield result

    def close(self) -> None:
        self._results.close()

    def _read(
        self, files: Iterable[Generator[_Item, None, None]]
    ) -> Generator[tuple[_Item, Prepared] | Error | None, None, None]:
        """After each file's frames comes its error, or None."""
        for file in files:
            try:
                with closing(file):
                    for item in file:
                        yield item, self._detector.prepare(*self._frame_of(item))
            except Error as error:
                yield error
            else:
                yield None

    def _detected(
        self, files: Iterable[Generator[_Item, None, None]]
    ) -> Generator[tuple[_Item, Detections] | Error | None, None, None]:
        with closing(self._read(files)) as entries:
            while True:
                waiting, frames = [], []
                for entry in entries:
                    waiting.append(entry)
                    if isinstance(entry, tuple):
                        frames.append(entry[1])
                    if len(frames) in (0, self._detector.batch):
                        break
                if not waiting:
                    return
                found = iter(self._detector(frames))
                for entry in waiting:
                    yield (entry[0], next(found)) if isinstance(entry, tuple) else entry
