"""`load_mmdet`: a detector from an mmdet config and a checkpoint, with no download or extension."""

from __future__ import annotations

import logging
import warnings
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, Mapping
from unittest import mock

import torch

from trt_deform.errors import Error, InputError, SetupError, raise_if_exhausted
from trt_deform.files import PathLike
from trt_deform.formats.images import Preprocessing

from .adapt.extensions import without_extensions
from .adapt.mmdetection import RawDetector
from .checkpoints.weights import load_weights

if TYPE_CHECKING:
    from mmdet.models import BaseDetector
    from mmengine import Config

SUFFIXES = (".py", ".json", ".yaml", ".yml")
_NO_CONFIG = "If the file defines a model in PyTorch, name what makes it, as in file.py:callable."


def load_mmdet(
    config: PathLike | Config, weights: PathLike | None = None, *, weights_key: str | None = None
) -> RawDetector:
    """A module for `export`, which gives the heads' raw outputs. Its `detector` is mmdet's model.

    It prints how the images must be normalised. Without `weights`, they are seeded.
    """
    with without_extensions(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _import_mmdet(config)
        try:
            detector = _build(config, seeded=weights is None)
        except Error:
            raise
        except Exception as error:  # the config is the user's code, and so may be what it names
            raise_if_exhausted(error, "Cannot make the model")
            raise InputError(
                f"Cannot make the model of {_name(config)}: {type(error).__name__}: "
                f"{str(error) or 'mmengine cannot read it as a config'}",
                "Give a config of mmdet 3, with the files in its _base_, and run from the folder "
                f"that its custom_imports are in. {_NO_CONFIG}",
            ) from error
    model = RawDetector(detector)
    if weights is not None:
        load_weights(detector, weights, key=weights_key)
    print(_describe(model))
    return model.eval()


def _name(config: PathLike | Config) -> str:
    return str(getattr(config, "filename", config) or "the config")


def _import_mmdet(config: PathLike | Config) -> None:
    try:
        mmcv = import_module("mmcv")
        # mmdet's last release refuses mmcv's last, 2.2.0, which came after it and works with it.
        version = "2.1.0" if mmcv.__version__.startswith("2.2.") else mmcv.__version__
        with mock.patch.object(mmcv, "__version__", version):
            import_module("mmdet.models")
        import_module("mmengine")
    except (ImportError, AssertionError) as error:
        raise SetupError(
            f"{_name(config)} is read as a config of mmdet, which cannot be imported: {error}",
            f"Run `pip install mmdet mmcv-lite`. {_NO_CONFIG}",
        ) from error


def _build(config: PathLike | Config, seeded: bool) -> BaseDetector:
    from mmengine import MODELS, Config, DefaultScope

    if not isinstance(config, Config):
        if not Path(config).is_file():
            raise InputError(f"There is no config file {config}.")
        config = Config.fromfile(Path(config))
    if not isinstance(config.get("model"), Mapping):
        raise InputError(
            f"{_name(config)} is no config of a detector: it has no `model = dict(...)`.",
            _NO_CONFIG,
        )
    if "language_model" in config.model:  # whose constructor would download it
        raise InputError(
            f"The model of {_name(config)} takes its prompt as text, which no engine can.",
            "Export transformers' Grounding DINO or MM Grounding DINO, which take tokens.",
        )
    scope = config.get("default_scope") or "mmdet"
    with DefaultScope.overwrite_default_scope(scope), torch.random.fork_rng(()), _quiet():
        torch.manual_seed(0)
        detector = MODELS.build(_self_contained(config.model))
        if seeded:  # some constructors leave their parameters unset
            detector.init_weights()
    return detector


def _self_contained(value: object) -> object:
    """A part of a config, without what it would download or needs several processes for."""
    if isinstance(value, (list, tuple)):
        return type(value)(_self_contained(each) for each in value if not _is_download(each))
    if not isinstance(value, dict):
        return value
    kept = {key: _self_contained(each) for key, each in value.items() if not _is_download(each)}
    if kept.get("pretrained"):
        kept["pretrained"] = False if kept["pretrained"] is True else None
    if kept.get("type") in ("SyncBN", "MMSyncBN"):
        kept["type"] = "BN"
        kept.pop("stats_mode", None)
    return type(value)(kept)


def _is_download(value: object) -> bool:
    return isinstance(value, dict) and "Pretrained" in str(value.get("type"))


@contextmanager
def _quiet() -> Iterator[None]:
    """mmengine logs how it initialised each parameter."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def preprocessing_of(model: RawDetector) -> Preprocessing:
    """What the detector's data preprocessor does to an image, which mmdet reads as BGR."""
    step = model.detector.data_preprocessor
    mean, std = (
        [round(value / 255, 8) for value in getattr(step, name).flatten().tolist()]
        if hasattr(step, name)
        else [default]
        for name, default in (("mean", 0), ("std", round(1 / 255, 8)))
    )
    return Preprocessing(mean, std, bgr=not getattr(step, "_channel_conversion", False))


def _describe(model: RawDetector) -> str:
    step = model.detector.data_preprocessor
    if not hasattr(step, "pad_size_divisor"):
        return "The config has no data_preprocessor: normalise images as its test pipeline does."
    ours = preprocessing_of(model)
    mean, std = (", ".join(f"{255 * v:g}" for v in values) for values in (ours.mean, ours.std))
    options = [f"--{n} {','.join(f'{v:g}' for v in getattr(ours, n))}" for n in ("mean", "std")]
    padding = f" mmdet pads each side to a multiple of {step.pad_size_divisor}."
    return (
        f"The data preprocessor is not exported. The input is {'BGR' if ours.bgr else 'RGB'} in "
        f"0 to 255, less the mean [{mean}], divided by the std [{std}]; for `trt-deform run`, "
        f"{' '.join(options)}{' --bgr' * ours.bgr}.{padding * (step.pad_size_divisor > 1)}"
    )
