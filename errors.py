"""Every exception that layertap raises on purpose. A message names the cause in one line."""

__all__ = [
    "BackendError",
    "BufferImportError",
    "CaptureError",
    "ConfigurationError",
    "ExecutionError",
    "InputError",
    "LayertapError",
    "ModelError",
    "NetworkError",
    "ProtocolError",
    "UnsupportedOperatorError",
]


class LayertapError(Exception):
    """The base of all of layertap's errors."""


class ConfigurationError(LayertapError, ValueError):
    """An option, address or settings file cannot be used."""


class ModelError(LayertapError):
    """A model is missing, damaged, inconsistent or past a limit."""


class UnsupportedOperatorError(ModelError):
    """None of the chosen backends can run some of a model's operators."""


class InputError(LayertapError, ValueError):
    """An input or output array has the wrong name, shape or type."""


class BufferImportError(InputError):
    """A buffer cannot be used without a copy."""


class NetworkError(LayertapError):
    """A network is not loaded, or may not be used in this way."""


class BackendError(LayertapError):
    """A backend is unknown or unavailable, or could not load or unload a network."""


class ExecutionError(LayertapError):
    """A layer failed while it ran."""


class ProtocolError(LayertapError):
    """A peer's bytes break the profiling protocol."""


class CaptureError(LayertapError):
    """A capture cannot be read or written."""


def one_line(error: BaseException) -> str:
    """The gist of another library's exception."""
    return " ".join(str(error).split())[:300] or type(error).__name__
