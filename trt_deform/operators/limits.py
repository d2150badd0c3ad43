"""The limits that all kernels share, as in plugins/ops/, and the two ways in which a node fails."""

from __future__ import annotations

from trt_deform.errors import InputError

MAX_ELEMENTS = (1 << 31) - 1
MAX_RANK = 8
MAX_SIDE = 1 << 22
MAX_FRAME_SIDE = 16384
MAX_BATCH = 65535
MAX_CHANNELS = 32768
MAX_TAPS = 1024
#: For a stride or a dilation.
MAX_STEP = 1024
MAX_PADDING = 65535
MAX_SCALE = 1e6
BLOCK_SIZES = (64, 128, 256, 512, 1024)
#: The numbers that stand for no size in particular.
BLOCK_MODES = {None: 0, "auto": -1, "default": -2}


class NodeError(InputError):
    """A node's attributes or inputs do not go together. `reason` is a clause that says how."""

    verdict = "is not valid"
    advice = "Correct it as docs/plugins.md describes."

    def __init__(self, reason: str, remedy: str = "", subject: str = "layer") -> None:
        super().__init__(f"The {subject} {self.verdict}: {reason}.", remedy or self.advice)
        self.reason = reason
        self.args = reason, remedy, subject  # what a pickle makes it from

    def about(self, subject: str, remedy: str = "") -> NodeError:
        """The same error, with the layer or node named."""
        return type(self)(self.reason, remedy, subject)


class LimitError(NodeError):
    """A node has a meaning, but is more than the kernels take."""

    verdict = "is beyond the plugin's limits"
    advice = (
        "Keep the layer within the limits in docs/plugins.md, or split it into several that are."
    )


def within(name: str, count: int | None, most: int, least: int = 1) -> None:
    """A count that is None is not known, and passes."""
    if count is not None and count < least:
        raise NodeError(f"{name} must be at least {least}, got {count}")
    if count is not None and count > most:
        raise LimitError(f"{name} must be at most {most}, got {count}")
