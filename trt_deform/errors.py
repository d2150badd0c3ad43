"""The failures that a user can cause or cure."""

from __future__ import annotations


class Error(Exception):
    """An expected failure: what went wrong, and what to do about it."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\nRemedy: {self.remedy}" if self.remedy else self.cause


class SetupError(Error):
    """A package, compiler, driver or GPU is missing, or does not match the others."""


class InputError(Error):
    """An argument, array or file is not what was expected."""


class PluginError(Error):
    """The native library refused an operator's attributes, shapes or launch."""


class ExportError(Error):
    """A model or graph cannot be converted faithfully."""


class BuildError(Error):
    """TensorRT could not parse or build a model."""


class EngineError(Error):
    """An engine could not be loaded or run."""


class VerificationError(Error):
    """An engine's outputs differ from the reference."""
