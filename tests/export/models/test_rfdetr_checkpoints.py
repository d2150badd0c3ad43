"""`trt-deform export checkpoint.pth` gives the model that rfdetr trained, and downloads nothing."""

import json
import os
import socket
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.export.detectors import seeded
from tests.marks import slow
from trt_deform import InputError, cli
from trt_deform.formats import detector, examples
from trt_deform_export import models
from trt_deform_export.loading import checkpoint
from trt_deform_export.loading.command_line import export_named

from . import packages
from .whole import FRAMES, assert_same_boxes


@pytest.fixture(autouse=True)
def shallow_and_offline(monkeypatch):
    """No setting of rfdetr's shortens its backbone."""
    dinov2 = pytest.importorskip("rfdetr.models.backbone.dinov2")
    real = dinov2.DinoV2.__init__

    def init(self, *arguments, **options):
        real(self, *arguments, **options)
        layers = self.encoder.encoder.layer
        self.encoder.encoder.layer = layers[: max(options["out_feature_indexes"])]

    monkeypatch.setattr(dinov2.DinoV2, "__init__", init)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it downloads"))


@pytest.fixture(scope="module")
def trained():
    return packages.rfdetr()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "checkpoint_best_total.pth"


def best(model):
    """As a run saves its best weights."""
    described = {
        "model_name": type(model).__name__,
        "model_config": model.model_config.model_dump(),
    }
    args = {"class_names": model.class_names}
    return {"model": model.model.model.state_dict(), "args": args, **described}


def last(model):
    saved = best(model)
    weights = {f"model._orig_mod.{name}": value for name, value in saved.pop("model").items()}
    return {**saved, "state_dict": weights}


def first_releases(model):
    saved = best(model)
    args = Namespace(**saved["model_config"], **saved["args"], output_dir=Path("output"))
    args.num_classes = 90  # it stayed that of the pretrained weights
    weights = {name: x for name, x in saved["model"].items() if name != "_kp_active_mask"}
    return {"model": weights, "ema_model": {n: x + 1 for n, x in weights.items()}, "args": args}


def restored(file, key=None):
    return models.restore(checkpoint.read(file), file, key)


def assert_same(ours, theirs):
    side = theirs.model.resolution
    assert (ours.model.resolution, ours.class_names) == (side, theirs.class_names)
    assert ours.model.postprocess.num_select == theirs.model.postprocess.num_select
    image = torch.rand(1, 3, side, side)
    with torch.no_grad():
        found, expected = (each.model.model.eval()(image) for each in (ours, theirs))
    torch.testing.assert_close(found, {n: x for n, x in expected.items() if "pred" in n})


@pytest.mark.slow
def test_the_command(trained, file, path):
    torch.save(best(trained), file)
    assert cli.main(["export", str(file), "--detector", "-o", str(path)]) == 0
    assert detector.read(path).classes == ("cat", "dog", "2")
    theirs = trained.predict(FRAMES[0].copy(), threshold=0.001)
    assert_same_boxes(path, FRAMES[0], theirs.xyxy, theirs.confidence, theirs.class_id)


@pytest.mark.slow
def test_raw_outputs_of_segmentation(file, path):
    model = packages.rfdetr("RFDETRSegNano")
    torch.save(best(model), file)
    export_named(str(file), path)
    case = examples.load(path).cases[0]
    expected = model.model.model.eval()(*map(torch.from_numpy, case.inputs.values()))
    assert set(case.outputs) == {"pred_logits", "pred_boxes", "pred_masks"}
    for name, found in case.outputs.items():
        np.testing.assert_allclose(found, expected[name].detach(), atol=1e-3)


@pytest.mark.parametrize("form", [slow(best), slow(last), first_releases])
def test_each_kind_of_file(trained, file, form):
    torch.save(form(trained), file)
    assert_same(restored(file), trained)


@pytest.mark.slow
def test_other_weights_by_their_key(trained, file):
    torch.save(first_releases(trained), file)
    ours, theirs = (x.model.model.class_embed.bias for x in (restored(file, "ema_model"), trained))
    torch.testing.assert_close(ours, theirs + 1)
    with pytest.raises(InputError, match="one of model, ema_model"):
        restored(file, "ema")


@pytest.mark.slow
def test_a_stripped_file_needs_the_runs_settings(trained, file):
    saved = best(trained)
    run = {"model_config": saved.pop("model_config"), "model_config_type": "RFDETRNanoConfig"}
    torch.save(saved, file)
    with pytest.raises(InputError, match=r"training_config\.json beside"):
        restored(file)
    beside = file.with_name("training_config.json")
    beside.write_text(json.dumps(run)[:-1])
    with pytest.raises(InputError, match=r"training_config\.json is damaged"):
        restored(file)
    beside.write_text(json.dumps(run), "utf-8-sig")
    assert_same(restored(file), trained)
    run["model_config"].update(resolution=256, positional_encoding_size=16)  # of a later run
    beside.write_text(json.dumps(run))
    with pytest.raises(InputError, match=r"changed .*position_embeddings"):
        restored(file)


@pytest.mark.slow
def test_a_backbone_of_dinov2s_own_form_is_not_downloaded(trained, file):
    saved, embeddings = best(trained), "backbone.0.encoder.encoder.embeddings."
    saved["model_config"].update(patch_size=14, positional_encoding_size=37, resolution=112)
    saved["model"][f"{embeddings}position_embeddings"] = torch.rand(1, 37**2 + 1, 384)
    saved["model"][f"{embeddings}patch_embeddings.projection.weight"] = torch.rand(384, 3, 14, 14)
    torch.save(saved, file)
    torch.testing.assert_close(restored(file).model.model.state_dict(), saved["model"])


@pytest.mark.slow
def test_a_variants_defaults_at_another_size(file):
    import rfdetr

    model = rfdetr.RFDETRNano(pretrain_weights=None, resolution=320, num_classes=1, device="cpu")
    seeded(model.model.model)
    model.model.class_names = ["cat"]
    saved = best(model)
    del saved["model_config"]
    torch.save(saved, file)
    assert_same(restored(file), model)


@pytest.mark.slow
def test_a_published_file_is_its_variant_whatever_it_records(tmp_path, monkeypatch):
    import rfdetr

    model = rfdetr.RFDETRNano(pretrain_weights=None, device="cpu")
    file = tmp_path / "rf-detr-nano.pth"
    torch.save({"model": model.model.model.state_dict(), "args": Namespace(resolution=64)}, file)
    with pytest.raises(InputError):
        restored(file)
    monkeypatch.setattr("rfdetr.assets.model_weights._validate_file_md5", lambda *_: True)
    assert_same(restored(file), model)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        slow(lambda x: x["model"].pop("bbox_embed.layers.0.bias"), "file lacks bbox_embed"),
        slow(lambda x: x["model"].update(more=torch.ones(2)), "model lacks more"),
        slow(lambda x: x["model_config"].update(dec_layers=2), "file lacks transformer.decoder"),
        slow(lambda x: x["model_config"].update(num_queries=10), "cannot make the model"),
        (lambda x: x["model_config"].update(dec_layers=10**9), "the limit is 64"),
        (lambda x: x["model_config"].update(encoder="somebody/else"), "cannot make the model"),
        (lambda x: [x.pop("model_config"), x.pop("model_name")], "does not record"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_does_not_fit_is_refused(trained, file, spoil, message):
    saved = best(trained)
    spoil(saved)
    torch.save(saved, file)
    with pytest.raises(InputError, match=message):
        restored(file)


@pytest.mark.slow
def test_no_code_in_the_file_is_run(trained, file):
    class Command:
        def __reduce__(self):
            return os.mkdir, (str(file.with_name("ran")),)

    saved = best(trained)
    saved["args"]["hook"] = saved["model_config"]["license"] = Command()
    torch.save(saved, file)
    assert_same(restored(file), trained)
    assert not file.with_name("ran").exists()
