"""What a PyTorch model and its examples say about the whole detector that it is to become."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from trt_deform.errors import InputError
from trt_deform_export.graph.detecting import settings
from trt_deform_export.graph.detecting.whole import ONE_IMAGE, Plan

from .wrapper import ExampleInputs


def settings_of(model: nn.Module, request: settings.Request, target: str) -> settings.Settings:
    """With those of a transformers or ultralytics model, which may be inside a wrapper."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        makers = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
        config, names = getattr(module, "config", None), getattr(module, "names", None)
        if (
            "transformers" in makers
            and type(module).__name__.endswith("ObjectDetection")
            and config
        ):
            return settings.gather(
                request, target, {"config": config.to_dict()}, config.name_or_path
            )
        if "ultralytics" in makers and isinstance(names, (dict, list)):
            is_detr = any("DETR" in type(part).__name__ for part in module.modules())
            names = names if isinstance(names, dict) else dict(enumerate(names))
            return settings.gather(request, target, settings.of_ultralytics(names, is_detr))
    return settings.gather(request, target, {})


def planned(
    chosen: settings.Settings, examples: Sequence[ExampleInputs]
) -> tuple[Plan, list[ExampleInputs]]:
    """The plan, and the first example with each of its frames in place of the image."""
    examples = list(map(_without_mask, examples))
    images = [_image(example) for example in examples]
    plan = Plan(chosen, images)
    return plan, [
        pytree.tree_map_only((torch.Tensor, np.ndarray), lambda _, x=x: x, examples[0])
        for x in map(torch.from_numpy, plan.inputs)
    ]


def _without_mask(example: ExampleInputs) -> ExampleInputs:
    """A preprocessor's result, less a mask that hides nothing: the model makes that itself."""
    if not isinstance(example, Mapping):
        return example
    mask = example.get("pixel_mask")
    idle = isinstance(mask, (torch.Tensor, np.ndarray)) and bool(mask.all())
    return {name: value for name, value in example.items() if not (idle and value is mask)}


def _image(example: ExampleInputs) -> np.ndarray:
    arrays = [x for x in pytree.tree_leaves(example) if isinstance(x, (torch.Tensor, np.ndarray))]
    if len(arrays) != 1:
        raise InputError(f"The example has {len(arrays)} tensors.", ONE_IMAGE)
    image = torch.as_tensor(arrays[0]).detach().cpu()
    return (image.float() if image.is_floating_point() else image).numpy()
