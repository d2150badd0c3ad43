"""TensorRT plugins for deformable convolution and attention: the device side."""

from .building.builder import build_engine
from .building.verification import verify
from .detection.detections import Detections
from .detection.detector import Detector
from .detection.frame import Frame
from .errors import (
    BuildError,
    EngineError,
    Error,
    ExportError,
    InputError,
    InternalError,
    PluginError,
    ResourceError,
    SetupError,
    StaleError,
    VerificationError,
)
from .runtime.engine import Engine
from .runtime.memory import DeviceArray

__all__ = [
    "BuildError",
    "Detections",
    "Detector",
    "DeviceArray",
    "Engine",
    "EngineError",
    "Error",
    "ExportError",
    "Frame",
    "InputError",
    "InternalError",
    "PluginError",
    "ResourceError",
    "SetupError",
    "StaleError",
    "VerificationError",
    "build_engine",
    "verify",
]
