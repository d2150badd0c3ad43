"""The `RFDETR` object that one of rfdetr's checkpoints describes, with all of its weights."""

from __future__ import annotations

import json
import math
import tempfile
import warnings
from pathlib import Path
from typing import Any, Mapping

import torch
from torch import Tensor

from trt_deform.errors import Error, InputError, raise_if_exhausted
from trt_deform_export.loading.checkpoint import Contents, member
from trt_deform_export.loading.unpickling import Inert
from trt_deform_export.loading.weights import listed

_QUERIES, _CLASSES = "query_feat.weight", "class_embed.bias"
_POSITIONS = "backbone.0.encoder.encoder.embeddings.position_embeddings"
#: It follows from the settings, and older checkpoints lack it.
_DERIVED = "_kp_active_mask"
#: A run writes its settings there, which stripped checkpoints of some releases lack.
_BESIDE = "training_config.json"
_MOST = {"dec_layers": 64, "group_detr": 64, "hidden_dim": 4096}
_LARGEST = 16384
_REMEDY = (
    f"Export another checkpoint of the run, such as checkpoint_best_ema.pth, or put its {_BESIDE} "
    "beside this one. Or write a function that returns the `RFDETR` object with the settings of "
    "the training, and name that as file.py:function."
)


def restore(contents: Contents, path: Path, key: str | None) -> Any:
    entries = contents.entries
    sets = [name[: -len(_QUERIES)] for name in entries if f".{name}".endswith(f".{_QUERIES}")]
    sets = [s for s in sets if {f"{s}{_CLASSES}", f"{s}refpoint_embed.weight"} <= entries.keys()]
    if not sets:
        return None
    starts = [f"{key}.".lstrip(".")] if key else ["model.", "state_dict.", ""]
    start = next((s for wanted in starts for s in sets if s.startswith(wanted)), None)
    if start is None:
        keys = listed([each[:-1] or "." for each in sets])
        raise InputError(
            f"{path} has no model under {key!r}.", f"Give --weights-key one of {keys}."
        )
    weights = {
        name[len(start) :]: entry.value
        for name, entry in entries.items()
        if name.startswith(start) and isinstance(entry.value, Tensor)
    }
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of deprecated variants and of pretrained weights
            return _published(path) or _trained(contents.root, weights, path)
    except Error:
        raise
    except Exception as error:  # the package's checks of settings and weights
        raise_if_exhausted(error, f"Cannot load {path}")
        reason = " ".join(str(error).split())[:400]
        missing = isinstance(error, ImportError)
        raise InputError(
            f"rfdetr cannot make the model in {path}: {type(error).__name__}: {reason}",
            "Install rfdetr, with the extras that the training had." if missing else _REMEDY,
        ) from error


def _variants() -> dict[str, Any]:
    from rfdetr import variants

    kinds = {name: x for name, x in vars(variants).items() if name.startswith("RFDETR")}
    return {name: x for name, x in kinds.items() if _defaults(x).get("pretrain_weights")}


def _defaults(variant: Any) -> dict[str, Any]:
    fields = getattr(getattr(variant, "_model_config_class", None), "model_fields", {})
    return {name: field.default for name, field in fields.items()}


def _named_by(file: object) -> str | None:
    """The variant whose pretrained weights have this file's name."""
    name = str(file).replace("\\", "/").rpartition("/")[2]
    return next(
        (n for n, x in _variants().items() if _defaults(x)["pretrain_weights"] == name), None
    )


def _published(path: Path) -> object | None:
    """Roboflow's own files, by their checksums: a variant's defaults are their description."""
    from rfdetr.assets.model_weights import validate_pretrain_weights

    if (name := _named_by(path)) and validate_pretrain_weights(str(path)):
        return _variants()[name](pretrain_weights=str(path.resolve()), device="cpu")
    return None


def _trained(root: object, weights: dict[str, Tensor], path: Path) -> object:
    from rfdetr.detr import RFDETR

    options = member(root, "args") or member(root, "hyper_parameters")
    options = options.attributes if isinstance(options, Inert) else options  # argparse's Namespace
    name, settings, names = _description(root, options if isinstance(options, dict) else {}, path)
    defaults = _defaults(_variants().get(name))
    side = math.isqrt(weights[_POSITIONS].shape[1] - 1) if _POSITIONS in weights else None
    if not settings:
        patch, usual = defaults.get("patch_size"), defaults.get("positional_encoding_size")
        if not (side and patch and usual and usual * patch == defaults["resolution"]):
            raise InputError(f"{path} does not record its model's settings.", _REMEDY)
        size = side * patch  # with which this variant's table of positions grows
        settings = {"resolution": size}
        print(f"{path} records no settings. Took {name}'s, at its weights' size of {size}.")
    settings = {n: x for n, x in settings.items() if n in defaults or not defaults}
    settings = {"positional_encoding_size": side, **settings} if side else settings
    for setting, value in settings.items():
        if isinstance(value, int) and value > (most := _MOST.get(setting, _LARGEST)):
            raise InputError(f"{path} has {setting}={value}, and the limit is {most}.", _REMEDY)
    layout = {n: defaults[n] for n in ("num_queries", "group_detr") if n in defaults}
    plain = {"model_name": name, "model_config": layout | settings, "args": {"class_names": names}}
    # Given no file, rfdetr downloads a backbone. The original may hold objects that it refuses.
    with tempfile.TemporaryDirectory() as folder:
        torch.save({"model": weights, **plain}, copy := Path(folder, "weights.pth"))
        model: Any = RFDETR.from_checkpoint(copy, device="cpu")
    _check_loaded(model.model.model.state_dict(), weights, path)
    return model


def _description(root: object, options: Mapping[str, Any], path: Path) -> tuple[Any, Any, Any]:
    """The variant's name, the model's settings and the class names, wherever a release has them."""
    name, names = member(root, "model_name"), options.get("class_names")
    settings: Any = member(root, "model_config") or (options if "resolution" in options else None)
    if not settings and (beside := path.with_name(_BESIDE)).is_file():
        try:
            run = json.loads(beside.read_bytes())
            settings, names = run["model_config"], names or run.get("class_names")
            name = name or run["model_config_type"].removesuffix("Config")
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{beside} is damaged: {error!r}.", _REMEDY) from error
    if not name:  # the first releases' settings are whole, but for what only Base had then
        name = "RFDETRBase" if settings else _named_by(options.get("pretrain_weights"))
    return name, settings and {n: x for n, x in settings.items() if _is_plain(x)}, names


def _is_plain(value: object) -> bool:
    values = value if isinstance(value, (list, tuple)) else [value]
    return all(isinstance(each, (bool, int, float, str)) for each in values)


def _check_loaded(own: Mapping[str, Tensor], weights: Mapping[str, Tensor], path: Path) -> None:
    """rfdetr leaves out, cuts and resizes what does not fit, with a warning at most."""
    both = [name for name in own if name in weights]
    faults = {
        "The file lacks": [name for name in own if name not in weights],
        "The model lacks": [name for name in weights if name not in own],
        "It changed": [n for n in both if not torch.equal(own[n], weights[n].to(own[n].dtype))],
    }
    faults = {text: [n for n in names if n != _DERIVED] for text, names in faults.items()}
    if found := [f"{text} {listed(names)}." for text, names in faults.items() if names]:
        cause = f"The weights of {path} do not fit the model that it describes."
        raise InputError(" ".join([cause, *found]), _REMEDY)
