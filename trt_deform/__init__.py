"""TensorRT plugins for deformable convolution and attention: the device side."""

from .builder import build_engine
from .engine import Engine
from .errors import (
    BuildError,
    EngineError,
    Error,
    ExportError,
    InputError,
    PluginError,
    ResourceError,
    SetupError,
    StaleError,
    VerificationError,
)
from .memory import DeviceArray
from .verification import verify

__all__ = [
    "BuildError",
    "DeviceArray",
    "Engine",
    "EngineError",
    "Error",
    "ExportError",
    "InputError",
    "PluginError",
    "ResourceError",
    "SetupError",
    "StaleError",
    "VerificationError",
    "build_engine",
    "verify",
]
