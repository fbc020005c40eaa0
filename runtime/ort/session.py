"""`ort.InferenceSession`: our session, with onnxruntime's argument names and result types."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ...errors import ConfigurationError
from ...pipe import ProfilingOptions
from .. import session
from ..device_spec import BackendChoice
from ..graph import TensorInfo
from ..session_parts.providers import Providers
from .capi.onnxruntime_pybind11_state import NoSuchFile


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A free size is its symbol, or None."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession(session.InferenceSession):
    """It also takes the keyword arguments of layertap's own, and ignores onnxruntime's others."""

    _default_profiling: ClassVar[Callable[[], ProfilingOptions]] = ProfilingOptions

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Any = None,
        *,
        backends: Sequence[BackendChoice] | None = None,
        threads: int | None = None,
        profiling: ProfilingOptions | None = None,
        backend_options: Mapping[str, Mapping[str, Any]] | None = None,
        name: str | None = None,
        **others: Any,
    ) -> None:
        path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        if path is not None and not Path(path).exists():
            raise NoSuchFile(f"{path}: there is no such file")
        self._model_path = path  # libraries such as optimum read it
        super().__init__(
            path_or_bytes,
            sess_options,
            providers,
            provider_options,
            backends=backends,
            threads=threads,
            profiling=profiling or InferenceSession._default_profiling(),
            backend_options=backend_options,
            name=name,
        )
        if copy := getattr(sess_options, "optimized_model_filepath", ""):
            _save(path_or_bytes, Path(copy))

    def get_inputs(self) -> list[NodeArg]:  # type: ignore[override]
        return list(map(_node_arg, super().get_inputs()))

    def get_outputs(self) -> list[NodeArg]:  # type: ignore[override]
        return list(map(_node_arg, super().get_outputs()))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None can be fed: weights are packed when the model loads."""
        return []

    def get_profiling_start_time_ns(self) -> int:
        """The Unix time from which the profile file's events count; 0 if there is no such file."""
        return self._profile_file.start_unix_ns if self._profile_file else 0

    def disable_fallback(self) -> None:
        """Do nothing: a failed run is never tried again on other providers."""

    def enable_fallback(self) -> None:
        """Do nothing, likewise."""


def _node_arg(info: TensorInfo) -> NodeArg:
    return NodeArg(info.name, info.type, list(info.shape or ()))


def _save(model: str | bytes | os.PathLike[str], path: Path) -> None:
    try:
        if isinstance(model, bytes):
            path.write_bytes(model)
        else:
            with suppress(shutil.SameFileError):
                shutil.copyfile(model, path)
    except OSError as error:
        raise ConfigurationError(f"cannot write {path}: {error.strerror}") from error
