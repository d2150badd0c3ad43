"""`lower` and `rewrite`, from one file to another."""

from __future__ import annotations

from trt_deform import examples
from trt_deform.files import PathLike

from .pipeline import lower_model
from .storage import read, save_model


def lower(src: PathLike, dst: PathLike) -> None:
    """Write `src` to `dst` with standard ONNX in place of its plugin nodes."""
    model, external = read(src)
    known = examples.load(src)
    save_model(lower_model(model), dst, external)
    if known:
        for case in known.cases:
            case.layers = {}
        examples.save(dst, known)
