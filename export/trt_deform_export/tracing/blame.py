"""Tells trt-deform's faults from the model's, where the two run inside one another."""

from __future__ import annotations

import dis

from trt_deform.errors import Error, internal
from trt_deform_export.stack_frames import Role, role_of


def raise_if_ours(failure: Error) -> None:
    """Raise InternalError if `failure` comes from an exception in the code that watches a run."""
    error: BaseException = failure
    while error.__cause__ is not None:
        error = error.__cause__
    place = error.__traceback__
    # With the last two, torch refuses an operation and `traced_numbers` a line.
    if place is None or isinstance(error, (Error, RuntimeError, ValueError)):
        return
    while place.tb_next is not None:
        place = place.tb_next
    # A built-in function has no frame, so its refusal of the model's `*args` shows in ours.
    forwards = dis.opname[place.tb_frame.f_code.co_code[place.tb_lasti]] == "CALL_FUNCTION_EX"
    if role_of(place.tb_frame) & (Role.OURS | Role.REPLACEMENT) == Role.OURS and not forwards:
        raise internal(error, "Cannot export the model") from error
