"""mmdet's own configs, made shallow and narrow, with checkpoints as its runner saves them."""

import copy
from importlib.util import find_spec
from pathlib import Path

import torch

from trt_deform_export import load_mmdet

STAGES = [8, 16, 32, 64]
BACKBONE = {"depth": 18, "base_channels": 8, "stem_channels": 8}
DCN_BACKBONE = {"base_channels": 2, "stem_channels": 8, "stage_with_dcn": (False,) * 3 + (True,)}
BOX_HEAD = {"type": "Shared2FCBBoxHead", "in_channels": 32, "fc_out_channels": 16, "num_classes": 3}
FPN = {"in_channels": STAGES, "out_channels": 32}
HEAD = {"num_classes": 3, "in_channels": 32, "feat_channels": 32}
WIDE = {"embed_dims": 32}
LAYER = {"self_attn_cfg": WIDE, "ffn_cfg": {**WIDE, "feedforward_channels": 32}}
ENCODER = {"num_layers": 1, "layer_cfg": LAYER}
DECODER = {"num_layers": 2, "layer_cfg": {**LAYER, "cross_attn_cfg": WIDE}}
THIN = {"ffn_cfg": {"feedforward_channels": 32}}
POSITIONS = {"num_feats": 16}

#: Each detector's config in mmdet, and what is changed in its model.
CONFIGS = {
    "fcos": (
        "fcos/fcos_r50-dcn-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py",
        {
            "backbone": {**BACKBONE, "dcn": None, "norm_cfg": {"type": "SyncBN"}},
            "neck": {**FPN, "num_outs": 3},
            "bbox_head": {**HEAD, "stacked_convs": 1, "strides": [8, 16, 32]},
        },
    ),
    "atss": (
        "dyhead/atss_r50_fpn_dyhead_1x_coco.py",
        {
            "backbone": BACKBONE,
            "neck": [
                {"type": "FPN", **FPN, "start_level": 2, "num_outs": 2},
                {"type": "DyHead", "in_channels": 32, "out_channels": 32, "num_blocks": 1},
            ],
            "bbox_head": {**HEAD, "anchor_generator": {"strides": [16, 32]}},
        },
    ),
    "deformable": (
        "deformable_detr/deformable-detr_r50_16xb2-50e_coco.py",
        {
            "num_queries": 20,
            "backbone": BACKBONE,
            "neck": {"in_channels": STAGES[1:]},
            "encoder": {"num_layers": 1, "layer_cfg": THIN},
            "decoder": {"num_layers": 1, "layer_cfg": THIN},
            "bbox_head": {"num_classes": 3},
            "test_cfg": {"max_per_img": 30},
        },
    ),
    "dino": (
        "dino/dino-4scale_r50_8xb2-12e_coco.py",
        {
            "num_queries": 10,
            "backbone": BACKBONE,
            "neck": {"in_channels": STAGES[1:]},  # DINO's code fixes the width at 256
            "encoder": {"num_layers": 1, "layer_cfg": THIN},
            "decoder": {"num_layers": 2, "layer_cfg": THIN},
            "bbox_head": {"num_classes": 3},
            "test_cfg": {"max_per_img": 20},
        },
    ),
    "cascade": (
        "dcn/cascade-mask-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py",
        {
            "backbone": DCN_BACKBONE,
            "neck": FPN,
            "rpn_head": {"in_channels": 32, "feat_channels": 32},
            "roi_head": {
                "bbox_roi_extractor": {"out_channels": 32, "finest_scale": 14},
                "bbox_head": [{**BOX_HEAD, "reg_class_agnostic": i == 1} for i in range(3)],
            },
            "test_cfg": {"rpn": {"nms_pre": 60, "max_per_img": 40}},
        },
    ),
    "mask2former": (
        "mask2former/mask2former_r50_8xb2-lsj-50e_coco.py",
        {
            "backbone": BACKBONE,
            "panoptic_head": {
                **FPN,
                "feat_channels": 32,
                "num_queries": 10,
                "pixel_decoder": {"encoder": ENCODER, "positional_encoding": POSITIONS},
                "positional_encoding": POSITIONS,
                "transformer_decoder": DECODER,
            },
        },
    ),
}


def write(name, folder):
    """The paths of a config and its checkpoint, and mmdet's model with those weights."""
    base, changes = CONFIGS[name]
    base = Path(find_spec("mmdet").origin).parent / ".mim/configs" / base
    config, checkpoint = folder / f"{name}.py", folder / f"{name}.pth"
    config.write_text(f"_base_ = {str(base)!r}\nmodel = {changes!r}\n")
    detector = load_mmdet(config).detector
    with torch.no_grad():
        for parameter in detector.parameters():  # offsets and many other layers start at zero
            parameter += 0.05 * torch.randn_like(parameter)

    from mmengine import MessageHub

    hub = MessageHub("training")
    hub.update_scalar("train/loss", 0.5)
    meta = {"epoch": 12, "dataset_meta": {"classes": ("a", "b", "c")}}
    state = copy.deepcopy(detector.state_dict())
    torch.save({"meta": meta, "state_dict": state, "message_hub": hub.state_dict()}, checkpoint)
    return config, checkpoint, detector
