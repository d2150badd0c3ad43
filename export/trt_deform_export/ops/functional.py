"""The earlier home of `trt_deform_export.functional`."""

from trt_deform_export.functional import *  # noqa: F403
