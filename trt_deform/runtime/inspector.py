"""What TensorRT's engine inspector says of an engine's layers."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from trt_deform.library import backend

if TYPE_CHECKING:
    import tensorrt


def describe(
    engine: tensorrt.ICudaEngine, context: tensorrt.IExecutionContext | None = None
) -> str:
    """The inspector's JSON. Of dynamic shapes it knows only what `context` has inferred."""
    inspector = engine.create_engine_inspector()
    if context is not None:
        inspector.execution_context = context
    return str(inspector.get_engine_information(backend.tensorrt().LayerInformationFormat.JSON))


def layers(description: str) -> list[Any]:
    """A dict for each layer or, for an engine that was built without details, its name."""
    # TensorRT 8.6 separates the names of fused nodes by control characters, and escapes none.
    return list(json.loads(description, strict=False)["Layers"])
