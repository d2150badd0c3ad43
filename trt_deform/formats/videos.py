"""Video files, through PyAV. Frames are uint8 [height, width, 3] in RGB."""

from __future__ import annotations

import heapq
import re
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from trt_deform.errors import InputError, SetupError, raise_if_exhausted

from . import drawn
from .images import MAX_PIXELS

#: For each ending that can be written, FFmpeg's names of the container and of the encoder.
CODECS = {
    ".mp4": ("mp4", "libx264"),
    ".m4v": ("mp4", "libx264"),
    ".mov": ("mov", "libx264"),
    ".mkv": ("matroska", "libx264"),
    ".avi": ("avi", "mjpeg"),
    ".webm": ("webm", "libvpx-vp9"),
    ".ts": ("mpegts", "libx264"),
    ".mts": ("mpegts", "libx264"),
}
_ENCODER_OPTIONS = {
    # Without B-frames, every container keeps the first frame at time 0.
    "libx264": {"preset": "veryfast", "crf": "20", "bf": "0"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "25", "b": "0"},
    "mjpeg": {"qmin": "3", "qmax": "3"},
}
#: FFmpeg also opens text as a film of its characters, and lists that name other files.
_NOT_VIDEO = ("tty", "bin", "xbin", "adf", "idf", "concat", "hls", "dash", "imf", "image2")
#: HEIF's photographs. FFmpeg would give one of their tiles.
_STILL_BRANDS = ("heic", "heix", "mif1", "avif")
_USUAL_RATE = Fraction(30)
_TICK = Fraction(1, 90000)
_WHOLE = "Give a whole image or video file."


def _av() -> ModuleType:
    try:
        import av
        import av.filter
    except ImportError as error:
        raise SetupError(
            f"Videos need PyAV, which cannot be imported: {error}.",
            "Run `pip install '.[video]'` in trt-deform's repository.",
        ) from error
    return av


class Frame(NamedTuple):
    """`number` counts unreadable frames too; `time` is in seconds from the first readable one."""

    pixels: np.ndarray
    number: int
    time: float
    #: Whether it follows damage and comes before the next key frame, so parts may be wrong.
    damaged: bool


class Video:
    """Iterate over it once, for its frames turned upright; close it, or use `with`.

    Attributes:
        rate: the usual number of frames a second.
        streams: how many videos the file has. The first of the largest is read.
        aspect: a pixel's width over its height, once a frame has been read.
        faults: in how many places damage has been passed so far.
        cut_short: after the last frame, whether the file ended before the video did.
    """

    def __init__(self, path: Path) -> None:
        self._av, self.path = _av(), path
        self.faults, self.cut_short, self.aspect = 0, False, Fraction(1)
        self._converters: dict[tuple[int, int, str], Any] = {}
        with ExitStack() as stack:
            try:
                with self._errors() as logged:
                    # With the protocol given, no file's name is taken for an address.
                    opened = self._av.open(
                        f"file:{path}",
                        container_options={"protocol_whitelist": "file"},
                        metadata_errors="replace",
                    )
            except self._av.FFmpegError as error:
                raise_if_exhausted(error, f"Cannot read {path}")
                raise self._unreadable(error.strerror) from error
            self._file = stack.enter_context(opened)
            # Opening reads ahead, in a short file to its end.
            self._logged_early = self._by_demuxer(logged)
            self._stream = self._main_stream()
            stack.pop_all()
        self.rate = _plausible(self._stream.guessed_rate or self._stream.average_rate)

    def _unreadable(self, why: str) -> InputError:
        return InputError(f"Cannot read {self.path} as an image or a video: {why}.", _WHOLE)

    def _main_stream(self) -> Any:
        form, brand = self._file.format.name, self._file.metadata.get("major_brand")
        if brand in _STILL_BRANDS:
            raise self._unreadable("it is a HEIF photograph that this Pillow does not read")
        streams = [s for s in self._file.streams.video if s.codec_context]
        if self._file.streams.audio:  # a cover picture has no rate
            streams = [s for s in streams if s.average_rate or s.name not in ("mjpeg", "png")]
        is_still = form.endswith("_pipe") and form not in ("jpeg_pipe", "yuv4mpeg_pipe")
        if form in _NOT_VIDEO or is_still or not streams:
            raise self._unreadable("it has no video that can be decoded")
        self.streams = len(streams)
        stream = max(streams, key=lambda s: s.codec_context.width * s.codec_context.height)
        self._check_size(stream.codec_context)
        return stream

    def _check_size(self, frame: Any) -> None:
        if frame.width * frame.height > MAX_PIXELS:
            raise self._unreadable(f"its frames exceed the limit of {MAX_PIXELS:,} pixels")

    @contextmanager
    def _errors(self) -> Iterator[list[tuple[int, str, str]]]:
        """FFmpeg's log, which is all that tells of some damage that it skips over."""
        log = self._av.logging
        level, skip_repeated = log.get_level(), log.get_skip_repeated()
        log.set_level(log.ERROR)
        log.set_skip_repeated(False)
        try:
            with log.Capture(local=False) as logged:
                yield logged
        finally:
            log.set_level(level)
            log.set_skip_repeated(skip_repeated)

    def _by_demuxer(self, logged: list[tuple[int, str, str]]) -> list[str]:
        return [text for _, source, text in logged if source == self._file.format.name]

    def skim(self) -> None:
        """In place of iterating: set `faults` and `cut_short` from the packets, decoding none."""
        lost = sum(packet is None or packet.is_corrupt for packet in self._packets())
        self.faults += lost

    def _packets(self) -> Iterator[Any]:
        """The stream's packets, and None for each place where some are lost."""
        packets, count, reached = self._file.demux(self._stream), 0, 0
        ends = [text for text in self._logged_early if re.search("premature|partial", text)]
        self.faults += len(self._logged_early) > len(ends)
        while True:
            try:
                with self._errors() as logged:
                    packet = next(packets, None)
            except self._av.FFmpegError as error:
                raise_if_exhausted(error, f"Cannot read {self.path}")
                self.cut_short = True
                return
            if self._by_demuxer(logged):
                self.cut_short = True  # unless another packet follows
                yield None
            if packet is None:
                break
            if packet.size:  # an empty one would end the decoding
                self.cut_short, count = packet.is_corrupt, count + 1
                reached = max(reached, (packet.pts or packet.dts or 0) + (packet.duration or 1))
                yield packet
        self.cut_short |= bool(ends) or self._promises_more(count, reached)

    def _promises_more(self, count: int, reached: int) -> bool:
        """Whether the header has more than `count` frames, and a later end than `reached`.

        Neither tells alone: an edit list leaves frames out, and durations are often estimates.
        """
        stream = self._stream
        is_avi = self._file.format.name == "avi"  # its times count its frames
        end = stream.frames if is_avi else (stream.start_time or 0) + (stream.duration or 0)
        return bool(count < stream.frames and (end - reached) * stream.time_base * self.rate >= 1)

    def _decoded(self) -> Iterator[tuple[Any, int, bool]]:
        """Each frame, how many just before it are unreadable, and whether it may be damaged."""
        lost: list[float] = []
        damaged = False

        def decode(packet: Any) -> list[Any]:
            nonlocal damaged
            try:
                with self._errors() as logged:
                    found = list(self._stream.codec_context.decode(packet))
            except self._av.FFmpegError as error:
                raise_if_exhausted(error, f"Cannot read {self.path}")
                self.faults += 1
                if packet is not None:
                    heapq.heappush(lost, -np.inf if packet.pts is None else packet.pts)
                return []
            if logged and not found:  # a frame that lacks its references is dropped so
                self.faults, damaged = self.faults + 1, True
            return found

        def frames() -> Iterator[Any]:
            nonlocal damaged
            for packet in self._packets():
                if packet is None or packet.is_corrupt:
                    self.faults, damaged = self.faults + 1, True
                if packet is not None:
                    yield from decode(packet)
            yield from decode(None)

        for frame in frames():
            missed = 0
            while lost and (frame.pts is None or lost[0] < frame.pts):
                heapq.heappop(lost)
                missed += 1
            self.faults += frame.is_corrupt and not (damaged or missed)
            damaged = frame.is_corrupt or (bool(damaged or missed or lost) and not frame.key_frame)
            yield frame, missed, damaged

    def __iter__(self) -> Iterator[Frame]:
        number, time, shift, matrix = -1, -1 / self.rate, None, None
        for frame, missed, damaged in self._decoded():
            if matrix is None:
                matrix = _display_matrix(frame)
                self.aspect = Fraction(self._stream.sample_aspect_ratio or 1)
                self.aspect = self.aspect if matrix[0, 0] else 1 / self.aspect
            following = time + 1 / self.rate
            # AVI stores only the order of decoding.
            ticks = frame.dts if self._file.format.name == "avi" else frame.pts
            if ticks is not None:
                stamp = ticks * self._stream.time_base
                # Recordings that were joined each have their own clock.
                shift = following - stamp if shift is None or stamp + shift < time else shift
                following = stamp + shift
            number, time = number + 1 + missed, following
            yield Frame(_upright(self._rgb(frame), matrix), number, float(time), damaged)
        if matrix is None:
            raise self._unreadable("none of its frames can be decoded")

    def _rgb(self, frame: Any) -> np.ndarray:
        """Through a filter, because PyAV 12's own conversion takes every video for BT.601."""
        self._check_size(frame)
        key = width, height, form = frame.width, frame.height, frame.format.name
        if key not in self._converters:
            graph = self._av.filter.Graph()
            source = graph.add_buffer(width=width, height=height, format=form, time_base=_TICK)
            convert, sink = graph.add("format", "rgb24"), graph.add("buffersink")
            source.link_to(convert)
            convert.link_to(sink)
            graph.configure()
            self._converters = {key: graph}
        self._converters[key].push(frame)
        pixels: np.ndarray = self._converters[key].pull().to_ndarray()
        return pixels

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Video:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _plausible(rate: Fraction | float | None) -> Fraction:
    """A camera may not tell its rate."""
    return Fraction(rate).limit_denominator(1001) if rate and 0 < rate <= 1000 else _USUAL_RATE


def _display_matrix(frame: Any) -> np.ndarray:
    """A player shows the pixel (x, y) at (x, y) @ matrix; here to the nearest quarter turn."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return np.eye(2)
    matrix = np.frombuffer(bytes(stored), np.int32, 9).reshape(3, 3)[:2, :2].astype(float)
    straight = abs(matrix[0, 0]) >= abs(matrix[0, 1])
    signs: np.ndarray = np.where(matrix < 0, -1, 1) * (np.eye(2) if straight else 1 - np.eye(2))
    return signs


def _upright(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    across, down = matrix.sum(0).astype(int)
    return (pixels if matrix[0, 0] else pixels.swapaxes(0, 1))[::down, ::across]


class _Encoder:
    """Its stream takes the size of the first frame."""

    def __init__(self, file: Any, codec: str, rate: Fraction, aspect: Fraction, size: Any) -> None:
        height, width = size
        # The matrix with which PyAV converts: a player would otherwise guess one from the size.
        options = {**_ENCODER_OPTIONS[codec], "colorspace": "bt470bg"}
        self._file, self._stream = file, file.add_stream(codec, rate=rate, options=options)
        self._rate, self._earliest = rate, 0
        # AVI has no times, only a place for each frame at its one rate.
        self._tick = 1 / rate if file.format.name == "avi" else _TICK
        self._least_step = 1 if file.format.name == "avi" else 90  # Matroska counts milliseconds
        context = self._stream.codec_context
        context.width, context.height, context.time_base = width, height, self._tick
        self._stream.time_base = self._tick
        context.sample_aspect_ratio = aspect
        halves = width % 2 == height % 2 == 0
        context.pix_fmt = ("yuvj" if codec == "mjpeg" else "yuv") + ("420p" if halves else "444p")

    def add(self, frame: Any, time: float) -> None:
        wanted = round(time / self._tick)
        frame.pts, frame.time_base = max(wanted, self._earliest), self._tick
        self._earliest = frame.pts + self._least_step
        if (frame.pts - wanted) * self._tick > 2 / self._rate:
            raise InputError(
                f"The frames near {time:.2f} s follow each other faster than this kind of file "
                "can hold them.",
                "Name an .mp4 file.",
            )
        self._file.mux(self._stream.encode(frame))

    def finish(self) -> None:
        self._file.mux(self._stream.encode())
        self._file.close()


@contextmanager
def writing(
    path: Path, rate: Fraction | float, bgr: bool = False, aspect: Fraction = Fraction(1)
) -> Iterator[Callable[..., None]]:
    """A function that adds a frame, at a time in seconds or else at `rate`.

    The file appears if the block succeeds.
    """
    av, (container, codec) = _av(), CODECS[path.suffix.lower()]
    usual, count = _plausible(rate), 0
    encoder: _Encoder | None = None

    @contextmanager
    def reported() -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, av.codec.codec.UnknownCodecError) as error:
            raise_if_exhausted(error, f"Cannot write {path}")
            raise InputError(
                f"Cannot write {path} with {codec}: {getattr(error, 'strerror', 'PyAV lacks it')}.",
                "Check the free space, or name an .avi file.",
            ) from error

    def add(pixels: np.ndarray, time: float | None = None) -> None:
        nonlocal encoder, count
        with reported():
            encoder = encoder or _Encoder(file, codec, usual, aspect, pixels.shape[:2])
            order = "bgr24" if bgr else "rgb24"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), order)
            encoder.add(frame, float(count / usual) if time is None else time)
        count += 1

    with drawn.writing(path, container) as scratch:
        with reported():
            file = av.open(f"file:{scratch}", "w", format=container)
        try:
            yield add
            if encoder is None:
                raise InputError(f"There is no frame to write in {path}.", "Check the source.")
            with reported():
                encoder.finish()
        finally:
            with suppress(av.FFmpegError):  # after a failure, which is the one to tell of
                file.close()
