import inspect
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers

from tests.export import detectors
from tests.export.detectors import build
from tests.export.parity import Calls, assert_computes, assert_exports, operators
from tests.marks import slow
from trt_deform.errors import ExportError
from trt_deform.formats import examples
from trt_deform.operators import nodes
from trt_deform_export import export
from trt_deform_export.demo_model import photograph
from trt_deform_export.patching import catalog

pytestmark = pytest.mark.usefixtures("quiet")


def layout_model(version, **options):
    name = f"PPDocLayoutV{version}ForObjectDetection"
    if not hasattr(transformers, name):
        pytest.skip(f"this transformers has no {name}")
    backbone = detectors.hgnet((1, 2, 3, 4) if version == 3 else (2, 3, 4))
    return detectors.shorten(
        build(name, 1.2, backbone_config=backbone, **detectors.HYBRID, **options)
    )


# Each has its number of deformable layers.
FAMILIES = {
    "deformable_detr": (detectors.deformable_detr, 2),
    "two_stage": (
        lambda: detectors.deformable_detr(
            two_stage=True, with_box_refine=True, two_stage_num_proposals=20
        ),
        2,
    ),
    "rt_detr": (detectors.rt_detr, 1),
    "rt_detr_v2": (lambda: detectors.rt_detr("RTDetrV2ForObjectDetection"), 1),
    "discrete": (
        lambda: detectors.rt_detr("RTDetrV2ForObjectDetection", decoder_method="discrete"),
        1,
    ),
    "d_fine": (detectors.d_fine, 1),
    "deimv2": (lambda: detectors.d_fine("Deimv2ForObjectDetection"), 1),
    "rf_detr": (detectors.rf_detr, 1),
    "lw_detr": (detectors.lw_detr, 1),
    "mask2former": (detectors.mask2former, 1),
    "pp_doclayout_v3": (lambda: layout_model(3, x4_feat_dim=16, mask_feature_channels=[8, 8]), 1),
    "pp_doclayout_v4": (lambda: layout_model(4), 1),
}
# Each of these is close to another family.
RELATIVES = {"deformable_detr", "rt_detr_v2", "deimv2", "pp_doclayout_v3", "pp_doclayout_v4"}


def images(batch, height=128, width=128):
    return photograph(height, width) + 0.3 * torch.randn(batch, 3, height, width)


@pytest.mark.parametrize("family", [slow(f) if f in RELATIVES else f for f in FAMILIES])
def test_family(path, family):
    make, layers = FAMILIES[family]
    model = make()
    assert_exports(model, images(1), path, nodes.ATTN, layers)
    assert_computes(path, model, images(3))
    for order in examples.load(path).cases[0].orders:
        assert {"logits", "pred_boxes"} <= set(order.axes), "a query's outputs move together"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deformable_detr", "rf_detr"])
def test_family_under_dynamo(path, family):
    make, layers = FAMILIES[family]
    model = make()
    assert_exports(model, images(1), path, nodes.ATTN, layers, "dynamo")
    assert_computes(path, model, images(3))


@pytest.mark.parametrize("family", [slow("deformable_detr"), "rt_detr", slow("mask2former")])
def test_level_sizes_change_at_run_time(path, family):
    make, layers = FAMILIES[family]
    model = make()
    assert_exports(model, images(1), path, nodes.ATTN, layers, dynamic_axes={"in0": [0, 2, 3]})
    assert_computes(path, model, images(2, 224, 96))
    assert "CumSum" not in operators(path)


@pytest.mark.slow
def test_swin_pads_at_any_size(path):
    options = {"depths": [2, 1, 1, 1], "num_heads": [1, 1, 2, 2], "out_indices": [1, 2, 3, 4]}
    model = detectors.mask2former(transformers.SwinConfig(embed_dim=8, window_size=4, **options))
    axes = {"in0": [0, 2, 3]}
    assert_exports(model, images(1, 128, 160), path, nodes.ATTN, 1, dynamic_axes=axes)
    assert_computes(path, model, images(1, 130, 162))


def test_padded_images(path):
    def masks(batch):
        mask = torch.ones(batch, 128, 128, dtype=torch.long)
        mask[0, 70 + 8 * batch :] = 0
        return mask

    model = detectors.deformable_detr()
    assert_exports(model, (images(1), masks(1)), path, nodes.ATTN, 2)
    assert_computes(path, model, images(3), masks(3))


@pytest.mark.parametrize("family", [slow("deformable_detr"), "rt_detr"])
def test_jetpack4(path, family):
    make, layers = FAMILIES[family]
    assert_exports(make(), images(1), path, nodes.ATTN, layers, target="jetpack4")
    assert "LayerNormalization" not in operators(path)


@pytest.mark.parametrize("family", [slow("deformable_detr"), "rt_detr"])
def test_fp16(path, family):
    make, layers = FAMILIES[family]
    report = assert_exports(make(), images(1), path, nodes.ATTN, layers, fp16=True)
    assert min(report.errors.values()) > 1e-5


def test_only_predictions_are_outputs_unless_others_are_named(path):
    model = detectors.rt_detr()
    export(model, images(1), path)
    saved = examples.load(path)
    assert list(saved.cases[0].inputs) == ["pixel_values"]
    assert list(saved.cases[0].outputs) == ["logits", "pred_boxes"]
    assert {n for order in saved.cases[0].orders for n in order.axes} == {"logits", "pred_boxes"}
    export(model, images(1), path, output_names=["last_hidden_state"])
    assert list(examples.load(path).cases[0].outputs) == ["last_hidden_state"]


def test_pp_doclayout_v2_is_refused_by_name(path):
    model = layout_model(
        2,
        class_thresholds=[0.5] * 8,
        class_order=list(range(8)),
        reading_order_config={"num_hidden_layers": 1, "intermediate_size": 32},
    )
    with pytest.raises(ExportError, match="take_along_dim"):
        export(model, images(1), path, "jetpack7", exporter="tracing")


@pytest.mark.slow
def test_oneformer(path):
    model = detectors.oneformer()
    assert_exports(model, (images(1), torch.randint(9, (1, 8))), path, nodes.ATTN, 1)
    assert_computes(path, model, images(3), torch.randint(9, (3, 8)))


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "MM"])
def test_grounding_dino_takes_its_text_masks_as_inputs(path, prefix):
    model = detectors.grounding_dino(f"{prefix}GroundingDinoForObjectDetection")
    tokens = torch.tensor([[101, 2000, 1012, 2001, 2002, 1012, 102]])
    axes = {"pixel_values": [0], "input_ids": [0, 1]}
    assert_exports(
        model, (images(1), tokens), path, nodes.ATTN, 3, input_names=[*axes], dynamic_axes=axes
    )
    names = ["pixel_values", "input_ids", "text_self_attention_masks", "position_ids"]
    assert list(examples.load(path).cases[0].inputs) == names

    tokens = torch.tensor([[101, 2005, 2006, 2007, 1012, 2008, 1012, 102]])
    source = inspect.getmodule(model)
    make = source.generate_masks_with_special_tokens_and_transfer_map
    special = [torch.tensor(source.SPECIAL_TOKENS)] * (len(inspect.signature(make).parameters) - 1)
    ignoring_masks = Calls(lambda image, text, *_: model(image, text))
    assert_computes(path, ignoring_masks, images(1), tokens, *make(tokens, *special))


@pytest.mark.slow
def test_omdet_turbo_follows_its_prompt_past_its_cache(path):
    model = build(
        "OmDetTurboForObjectDetection",
        backbone_config=detectors.resnet(),
        text_config=transformers.CLIPTextConfig(**detectors.TEXT, bos_token_id=0, eos_token_id=2),
        apply_layernorm_after_vision_backbone=False,
        encoder_in_channels=[16] * 3,
        d_model=64,
        decoder_hidden_dim=64,
        encoder_hidden_dim=64,
        vision_features_channels=[64] * 3,
        text_projection_in_dim=32,
        text_projection_out_dim=32,
        class_embed_dim=32,
        encoder_dim_feedforward=64,
        decoder_dim_feedforward=64,
        decoder_num_layers=1,
        num_queries=20,
    )

    def inputs():
        classes, task = torch.randint(9, 99, (2, 5)), torch.randint(9, 99, (1, 5))
        prompt = classes, torch.ones_like(classes), task, torch.ones_like(task), torch.tensor([2])
        return images(1), *prompt

    assert_exports(model, inputs(), path, nodes.ATTN, 1, dynamic_axes=None)
    # The classes' mask serves only as a key of the cache, so the graph has no such input.
    image, classes, mask, *task = inputs()
    assert_computes(path, lambda *_: model(image, classes, mask, *task), image, classes, *task)


def test_every_family_samples_with_a_known_call():
    """Fails when a release of transformers adds a family that export would not convert."""
    families = [
        file
        for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
        if "scaleDeformableAttention(" in file.read_text().replace("Scale", "scale")
    ]
    assert len(families) >= 14
    for file in families:
        names = vars(import_module(f"transformers.models.{file.parent.name}.{file.stem}"))
        assert any(name.partition(".")[0] in names for name in catalog.REPLACEMENTS), file
