"""`InputGenerator` on tensors."""

from __future__ import annotations

from typing import Any, Mapping

import torch

from trt_deform_export.graph.analysis.inputs import InputGenerator, Sizes


class Samples:
    def __init__(self, inputs: Mapping[str, torch.Tensor], *rest: Any) -> None:
        self._made = InputGenerator({n: x.detach().numpy() for n, x in inputs.items()}, *rest)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._made, name)

    def at(self, sizes: Sizes) -> list[torch.Tensor]:
        return list(map(torch.from_numpy, self._made.at(sizes).values()))

    def fresh(self, sizes: Sizes) -> list[torch.Tensor]:
        return list(map(torch.from_numpy, self._made.fresh(sizes).values()))
