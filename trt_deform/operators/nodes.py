"""The list of operators, and what their ONNX nodes share; docs/plugins.md gives their meaning."""

from __future__ import annotations

from typing import Mapping

from trt_deform.errors import InputError

from .attributes import AttributeValue
from .chain import Chain
from .decode import Decode
from .deform_aggregate import DeformAggregate
from .deform_attn import DeformAttn
from .deform_conv import DeformConv
from .deform_multiview import DeformMultiview
from .dense_attn import DenseAttn
from .frame import Preprocess
from .int8 import DeformAttnInt8, DeformConvInt8
from .norm import GroupNorm, LayerNorm
from .rows import FlattenMaps, GatherRows
from .spec import Operator
from .upsample import Upsample

DOMAIN = "trt_deform"
DOMAIN_VERSION = 1
PLUGIN_VERSION = "1"
PLUGIN_NAMESPACE = ""

#: A node whose name starts with this computes coordinates or normalisation, and must stay FP32.
FP32_PREFIX = "fp32/"

CONV = DeformConv.op
AGGREGATE = DeformAggregate.op
ATTN = DeformAttn.op
MULTIVIEW = DeformMultiview.op
CONV_INT8 = DeformConvInt8.op
ATTN_INT8 = DeformAttnInt8.op
INT8 = (CONV_INT8, ATTN_INT8)
LAYER_NORM = LayerNorm.op
GROUP_NORM = GroupNorm.op
DENSE_ATTN = DenseAttn.op
UPSAMPLE = Upsample.op
FLATTEN_MAPS = FlattenMaps.op
GATHER_ROWS = GatherRows.op
FRAME = Preprocess.op
DECODE = Decode.op
CHAIN = Chain.op

SPECS: dict[str, type[Operator]] = {
    spec.op: spec
    for spec in (
        DeformConv,
        DeformAggregate,
        DeformAttn,
        DeformMultiview,
        DeformConvInt8,
        DeformAttnInt8,
        LayerNorm,
        GroupNorm,
        DenseAttn,
        Upsample,
        FlattenMaps,
        GatherRows,
        Preprocess,
        Decode,
        Chain,
    )
}
DEFORMABLE = tuple(op for op, spec in SPECS.items() if spec.is_deformable)
DEFAULTS = {op: spec.defaults() for op, spec in SPECS.items()}


def spec_of(op: str) -> type[Operator]:
    if op not in SPECS:
        raise InputError(
            f"{op!r} is not an operator of this release, which has {', '.join(SPECS)}.",
            "Correct the name, or use the release of trt-deform that wrote the file.",
        )
    return SPECS[op]


def with_defaults(op: str, attributes: Mapping[str, AttributeValue]) -> dict[str, AttributeValue]:
    return {**spec_of(op).defaults(), **attributes}
