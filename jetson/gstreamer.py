"""NV12 frames from GStreamer, as the stream lays them out. JetPack has its bindings, PyGObject."""

from __future__ import annotations

import importlib
import time
from functools import lru_cache
from typing import Any

from trt_deform import Error, Frame

#: For a Jetson's own buffers. nvvidconv writes BT.601 whatever it is given, and does not say so;
#: unmarked, a frame of 720 rows would be taken for BT.709.
FROM_NVMM = "nvvidconv ! video/x-raw,format=NV12,colorimetry=bt601"
#: For all others. NV12 passes through it untouched.
FROM_MEMORY = "videoconvert ! video/x-raw,format=NV12"
FIRST_FRAME_SECONDS = 20


@lru_cache(maxsize=None)
def bindings(name: str = "Gst") -> Any:
    try:
        import gi

        gi.require_version(name, "1.0")
        module = importlib.import_module(f"gi.repository.{name}")
    except (ImportError, ValueError) as error:
        raise Error(
            f"GStreamer's bindings cannot be imported: {error}.",
            "Run jetson/setup.sh, or install PyGObject and gir1.2-gst-plugins-base-1.0.",
        ) from error
    if name == "Gst":
        module.init(None)
    return module


def _info_of(sample: Any) -> Any:
    kind = bindings("GstVideo").VideoInfo
    if hasattr(kind, "new_from_caps"):
        return kind.new_from_caps(sample.get_caps())
    info = kind()  # before GStreamer 1.20, as on JetPack 5
    info.from_caps(sample.get_caps())
    return info


def nv12_of(sample: Any) -> Frame:
    video, info, buffer = bindings("GstVideo"), _info_of(sample), sample.get_buffer()
    matrices = {video.VideoColorMatrix.BT601: "bt601", video.VideoColorMatrix.BT709: "bt709"}
    # A buffer may have a layout of its own, in place of the usual one for its size.
    layout = video.buffer_get_video_meta(buffer) or info
    (pitch, chroma_pitch, *_), (luma, chroma, *_) = layout.stride, layout.offset
    if info.colorimetry.matrix not in matrices or pitch != chroma_pitch or chroma < luma:
        raise Error(
            f"The engine cannot read NV12 of colorimetry {info.colorimetry.to_string()}, with "
            f"planes at {luma} and {chroma} and pitches of {pitch} and {chroma_pitch}.",
            "Give a pipeline that ends with `videoconvert ! video/x-raw,format=BGRx`.",
        )
    full = "-full" if int(info.colorimetry.range) == 1 else ""  # GST_VIDEO_COLOR_RANGE_0_255
    is_mapped, mapped = buffer.map(bindings().MapFlags.READ)
    if not is_mapped:
        raise Error("A buffer cannot be read.", "Give a pipeline that ends in ordinary memory.")
    try:
        # A copy, so that a camera has its few buffers back at once.
        data = memoryview(bytes(mapped.data))[luma:]
    finally:
        buffer.unmap(mapped)
    format = f"nv12-{matrices[info.colorimetry.matrix]}{full}"
    return Frame(data, format, size=(info.height, info.width), pitch=pitch, chroma=chroma - luma)


class Stream:
    """The running pipeline of a source, such as "v4l2src device=/dev/video0". Close it.

    Attributes:
        is_live: whether frames come at their own pace. Only the newest is then kept, so that a slow
            model does not fall behind.
        rate: the frames a second, or 0 if the source does not tell.
        is_damaged: whether a decoder has passed over something that it could not read.
    """

    def __init__(self, source: str) -> None:
        self._gst = gst = bindings()
        from gi.repository import GLib

        self.is_stopped, self.is_damaged, self._failure = False, False, ""
        # videoflip turns a phone's video upright, and leaves any other untouched.
        sink = "videoflip name=flip video-direction=auto ! appsink name=sink"
        try:
            self._pipeline = gst.parse_launch_full(
                f"{source} ! decodebin name=decoder {sink} sync=false max-buffers=1",
                None,
                gst.ParseFlags.FATAL_ERRORS,
            )
        except GLib.Error as error:
            raise Error(f"{error.message}.", "Check the pipeline with gst-launch-1.0.") from error
        self._sink = self._pipeline.get_by_name("sink")
        self._pipeline.get_by_name("decoder").connect("pad-added", self._link)
        try:
            self.is_live = (
                self._pipeline.set_state(gst.State.PAUSED) == gst.StateChangeReturn.NO_PREROLL
            )
            self._sink.set_property("drop", self.is_live)
            self._pipeline.set_state(gst.State.PLAYING)
            sample = self._pull(time.monotonic() + FIRST_FRAME_SECONDS)
            if sample is None:
                raise Error("It gives no frame.", "Check the file or the camera.")
            self._first: tuple[Frame, float | None] | None = self._timed(sample)
        except BaseException:
            self.close()
            raise
        info = _info_of(sample)
        self.rate: float = info.fps_n / (info.fps_d or 1)

    def _link(self, decoder: Any, pad: Any) -> None:
        """Only once it is decoded is it known where a stream's frames lie."""
        caps = (pad.get_current_caps() or pad.query_caps(None)).to_string()
        flip = self._pipeline.get_by_name("flip")
        if caps.startswith("video/") and not flip.get_static_pad("sink").is_linked():
            description = FROM_NVMM if "memory:NVMM" in caps else FROM_MEMORY
            converter = self._gst.parse_bin_from_description(f"{description} ! identity", True)
            self._pipeline.add(converter)
            converter.link(flip)
            converter.sync_state_with_parent()
            pad.link(converter.get_static_pad("sink"))

    def _pull(self, deadline: float = float("inf")) -> Any:
        """The next sample; None at the end, once stopped, or at the deadline."""
        while not self.is_stopped and time.monotonic() < deadline:
            sample = self._sink.emit("try-pull-sample", self._gst.SECOND // 20)
            at_end = sample is None and self._sink.get_property("eos")
            self._read_messages()
            if sample is not None:
                return sample
            if self._failure:
                raise Error(self._failure, "Check the file or the camera.")
            if at_end:
                break
        return None

    def _read_messages(self) -> None:
        """Those of other kinds are dropped, or they would pile up."""
        kinds, errors = self._gst.MessageType, self._gst.StreamError
        while message := self._pipeline.get_bus().pop_filtered(kinds.ERROR | kinds.WARNING):
            if message.type == kinds.ERROR:
                error, detail = message.parse_error()
                reason = (detail or "").partition("\n")[2]  # after the place in GStreamer's source
                self._failure = self._failure or f"{error.message} {reason}".strip()
            elif message.parse_warning()[0].matches(errors.quark(), errors.DECODE):
                self.is_damaged = True

    def _timed(self, sample: Any) -> tuple[Frame, float | None]:
        stamp = sample.get_buffer().pts
        return nv12_of(sample), None if stamp == self._gst.CLOCK_TIME_NONE else stamp / 1e9

    def read(self) -> tuple[Frame, float | None] | None:
        """The next frame and its time in seconds, or None at the end."""
        first, self._first = self._first, None
        if first:
            return first
        sample = self._pull()
        return None if sample is None else self._timed(sample)

    def stop(self) -> None:
        """From any thread: end a `read` that waits, and all later ones."""
        self.is_stopped = True

    def close(self) -> None:
        self._pipeline.set_state(self._gst.State.NULL)
