"""Opens a file as a capture or as another runtime's profile, by its content."""

import logging
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from ...errors import CaptureError, LayertapError
from ...pipe import read_capture
from ...pipe.capture.format import SUFFIX
from ...pipe.capture.reader import read_merged
from ...pipe.capture.source import Source
from ...pipe.model import Batch
from ...pipe.wire.packets import ParseGuard
from . import armnn, onnx_runtime, pytorch
from .json_text import JsonText
from .runs import Profile, Run, batches_of

log = logging.getLogger(__name__)

_Reader = Callable[[JsonText, Profile], Iterator[Run]]
_FORMATS: dict[str, tuple[str, str, _Reader]] = {
    # The runtime: how its files start, what they hold early on, and their reader.
    "onnxruntime": (r"\s*\[", r'"cat"\s*:\s*"(Session|Node)"', onnx_runtime.read_runs),
    "PyTorch": (r"\s*[\[{]", r'"(schemaVersion|deviceProperties|cpu_op)"', pytorch.read_runs),
    "Arm NN": (r"[^\0]{16}", armnn.OPENING.pattern, armnn.read_runs),
}


def read_recording(path: Path, merged: bool = False) -> Iterator[Batch]:
    """The batches of a capture, a profile, or a folder of either, with plans over symbols.

    With `merged`, a capture is read by `read_merged`.
    """
    path = path.expanduser()
    if not (profiles := _profiles_at(path)):
        yield from read_merged(path) if merged else read_capture(path, symbolic_plans=True)
    for profile in profiles:
        yield from _read_profile(profile)


def is_profile(path: Path) -> bool:
    """Whether this is the profile of a runtime that we know. A pipe never is, and is not read."""
    with suppress(OSError, CaptureError):
        if path.is_file():
            with path.open("rb") as file:
                return _runtime_of(JsonText(Source(file))) is not None
    return False


def _profiles_at(path: Path) -> list[Path]:
    """The file itself, or the profiles in a folder that has no capture of ours."""
    files = [path]
    with suppress(OSError):
        files = sorted(path.iterdir())
        if any(SUFFIX in file.suffixes for file in files):
            return []
    return [file for file in files if is_profile(file)]


def _runtime_of(text: JsonText) -> str | None:
    for runtime, (opening, mark, _) in _FORMATS.items():
        if re.match(opening, text.start) and re.search(mark, text.start):
            return runtime
    return None


def _read_profile(path: Path) -> Iterator[Batch]:
    empty = True
    try:
        with path.open("rb") as file, ParseGuard("profile"):
            text = JsonText(Source(file))
            runtime = _runtime_of(text) or ""
            profile = Profile(runtime, f"{zlib.crc32(os.fsencode(path.absolute())):08x}")
            for batch in batches_of(profile, _FORMATS[runtime][2](text, profile)):
                empty = False
                yield batch
    except OSError as error:
        raise CaptureError(f"{path}: {error.strerror or error}") from None
    except LayertapError as error:
        raise CaptureError(f"{path}: {error}") from None
    if empty:
        cause = "was cut short before its first run ended" if text.cut_short else "holds no run"
        raise CaptureError(f"{path}: this profile of {runtime} {cause}")
    if text.cut_short:
        log.warning("%s was cut short: only what is whole in it was read", path)
