"""The examples on which a PyTorch model is exported when it is to become a whole detector."""

from __future__ import annotations

import inspect
from typing import Any, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from trt_deform.errors import Error, InputError
from trt_deform_export import models
from trt_deform_export.graph.detector import settings
from trt_deform_export.graph.detector.attach import ONE_IMAGE
from trt_deform_export.graph.detector.source import MASK
from trt_deform_export.graph.detector.whole import Plan

from .dynamic_axes import DynamicAxes
from .flat_model import ExampleInputs
from .references import References, Role


def settings_of(model: object, request: settings.Request | settings.Settings) -> settings.Settings:
    """The user's, with those of the model's framework."""
    if isinstance(request, settings.Settings):
        return request
    given = settings.listed_settings(request)
    chosen = settings.gather(given, models.of_model(model, given))
    forward = getattr(unwrapped(models.network(model, whole=True)), "forward", None)
    chosen.takes_mask = callable(forward) and MASK in inspect.signature(forward).parameters
    return chosen


def has_dynamic_batch(dynamic_axes: DynamicAxes | None, second_inputs: object) -> bool:
    """Any other dynamic axis is refused."""
    if not isinstance(dynamic_axes or {}, Mapping):
        raise InputError(f"dynamic_axes must be a dict, got {dynamic_axes!r}.", 'Write {"x": [0]}.')
    given = (dynamic_axes or {}).values()
    axes = [axis for each in given for axis in (each if isinstance(each, Iterable) else [each])]
    if any(axes) or second_inputs is not None:
        raise InputError(
            "A whole detector takes frames of any size, and its network one size.",
            "Make only the batch, axis 0, dynamic, and give no second_inputs.",
        )
    return bool(axes)


def unwrapped(model: Any) -> Any:
    """The module inside torch's own wrappers."""
    while isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        model = model.module
    return getattr(model, "_orig_mod", model)  # from torch.compile


def planned(
    chosen: settings.Settings, network: nn.Module, examples: Sequence[ExampleInputs], dynamic: bool
) -> tuple[Plan, list[ExampleInputs]]:
    """The plan, and the first example with each batch of its frames in place of the image."""
    first, *_ = examples = list(map(_without_mask, examples))
    plan = Plan(chosen, [_image(example) for example in examples], dynamic)
    if plan.config.pixel_mask and not isinstance(first, Mapping):
        arguments = first if isinstance(first, (tuple, list)) else (first,)
        first = dict(zip(inspect.signature(network.forward).parameters, arguments))
    made = []
    for image, mask in plan.inputs:
        x = torch.from_numpy(image)
        example = pytree.tree_map_only((torch.Tensor, np.ndarray), lambda _, x=x: x, first)
        made.append(
            {**example, MASK: torch.from_numpy(mask)} if plan.config.pixel_mask else example
        )
    return plan, made


def decide(plan: Plan, references: References) -> None:
    """The framework predicts with the deformable calls replaced, which may have no CPU code."""
    cases = [each.case for each in references.all if each.role is Role.GIVEN]
    refusals: list[Error] = []

    def run() -> list[torch.Tensor]:
        try:
            plan.decide(cases, references.flat.model)
        except Error as refusal:  # which the observer would blame on a layer
            refusals.append(refusal)
        return []

    references.observer.run(run, [], validate=False)
    if refusals:
        raise refusals[0]


def _without_mask(example: ExampleInputs) -> ExampleInputs:
    """A preprocessor's result, less its mask: the detector makes one from each frame."""
    if not isinstance(example, Mapping):
        return example
    return {name: value for name, value in example.items() if name != MASK}


def _image(example: ExampleInputs) -> np.ndarray:
    arrays = [x for x in pytree.tree_leaves(example) if isinstance(x, (torch.Tensor, np.ndarray))]
    if len(arrays) != 1:
        raise InputError(f"The example has {len(arrays)} tensors.", ONE_IMAGE)
    image = torch.as_tensor(arrays[0]).detach().cpu()
    return (image.float() if image.is_floating_point() else image).numpy()
