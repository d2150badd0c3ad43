"""The earlier home of `models.huggingface.patches`."""

from trt_deform_export.models.huggingface.patches import simplified as simplified
