"""The networks that CenterNet's descendants copy from its repository."""

from __future__ import annotations

from trt_deform_export.graph.detector.source import Fields, Source


def of_model(model: object, given: Fields) -> Source | None:
    """An hourglass returns a dict of maps for each of its stacks, and only the last is decoded."""
    stacks, heads = getattr(model, "nstack", None), getattr(model, "heads", None)
    if not (isinstance(stacks, int) and isinstance(heads, dict) and "hm" in heads):
        return None
    return Source("CenterNet", training_outputs=rf"output_(?!{stacks - 1}_)\d+_.*")
