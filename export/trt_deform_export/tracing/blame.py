"""Says where an exception arose: on which line of the model, or in trt-deform's own code."""

from __future__ import annotations

import dis
import linecache
import re
import sysconfig
import traceback
from pathlib import Path

import torch

from trt_deform.errors import Error, internal
from trt_deform_export.stack_frames import Role, role_of, role_of_file

_TORCH = f"{Path(torch.__file__).parent}/"
_LIBRARIES = re.compile(r"/(site|dist)-packages/")
_NOT_MODELS = re.compile(
    r"-packages/(numpy|onnx\w*|torchvision/ops)/|/trt_deform/(operators|errors)|^<(?!stdin|ipython)"
)
#: How the tracer writes the stack at which it recorded a node.
_RECORDED = re.compile(r"^(.+)\((\d+)\): \S+$", re.MULTILINE)
_MAX_LENGTH = 400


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


def described(error: BaseException, lines: int | None = None) -> str:
    """Its kind, the first `lines` of its message, and its place."""
    if isinstance(error, Error):
        return error.cause + place(error)
    text = str(error).strip()
    if lines:
        text = " ".join(text.splitlines()[:lines])[:_MAX_LENGTH]
    if not text:
        last = traceback.extract_tb(error.__traceback__)[-1:]
        where = "".join(f" in {frame.name}" for frame in last)
        text = "".join(f"`{frame.line}`" for frame in last if frame.line)
        text = f"{text or 'raised'}{where}, with no message"
    return f"{type(error).__name__}: {text}{place(error)}"


def place(error: BaseException) -> str:
    """The innermost line of the model, and of the user's own files if that is in a package."""
    frames = list(traceback.walk_tb(error.__traceback__))
    stack = [(frame.f_code.co_filename, number) for frame, number in frames]
    # While the graph is translated the model has returned, but its node knows where it arose.
    for node in (frame.f_locals.get("node") for frame, _ in frames):
        if isinstance(node, torch.Node):
            recorded = [(f, int(n)) for f, n in _RECORDED.findall(str(node.sourceRange()))]
            ours = [i for i, (file, _) in enumerate(recorded) if Role.CALLER in role_of_file(file)]
            stack = recorded[: ours[0] if ours else 0][::-1]
    lines = [(file, number) for file, number in stack if _is_the_models(file)]
    own = [line for line in lines if not _LIBRARIES.search(line[0])]
    return "".join(
        f"\n  at {file}:{number}: {linecache.getline(file, number).strip()[:160]}".rstrip(": ")
        for file, number in dict.fromkeys(lines[-1:] + own[-1:])
    )


def _is_the_models(file: str) -> bool:
    standard = file.startswith(sysconfig.get_path("stdlib")) and not _LIBRARIES.search(file)
    return not (
        standard or file.startswith(_TORCH) or role_of_file(file) or _NOT_MODELS.search(file)
    )
