"""Imports a model file as a graph. The format is detected from the content, not the name."""

import os
from pathlib import Path
from typing import Any

from ...errors import ModelError, UnsupportedOperatorError
from ...pipe.capture.format import SIGNATURE
from ..fork_barrier import delaying_forks
from ..graph import Graph
from ..limits import MAX_MODEL_BYTES
from ..stopwatch import Stopwatch, timed

_OTHER_FORMATS = {
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the model with `git lfs pull`",
    b"<": "it is an HTML or XML page; the download probably failed",
    b"{": "it is JSON text",
    b"pk\x03\x04": "it is a zip archive, such as a PyTorch checkpoint; export the model to ONNX",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"\x89hdf": "it is an HDF5 file, such as a Keras model; convert it to TFLite or ONNX",
    b"\x93numpy": "it is a numpy array",
    b"gguf": "it is a GGUF file",
}
"""Files that are often mistaken for a model, by their lower-cased first bytes."""


@delaying_forks()
def load_model(source: str | os.PathLike[str] | bytes | Any, name: str | None = None) -> Graph:
    """Import an ONNX or TFLite model from a path, from bytes or from an `onnx.ModelProto`.

    The network takes the file's stem as its name, unless `name` gives another.
    """
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    try:
        with Stopwatch() as watch, timed("parsing"):
            graph = _import(source, path, name or (path.stem if path else "network"))
            graph._preparation = watch.read()
            return graph
    except ModelError as error:
        kind = type(error) if isinstance(error, UnsupportedOperatorError) else ModelError
        raise kind(f"{path or 'the model'}: {error}") from error


def _import(source: Any, path: Path | None, name: str) -> Graph:
    from . import onnx_model

    if path:
        data = _read(path)
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    elif hasattr(source, "SerializeToString"):
        data = onnx_model.serialised(source)
    else:
        raise ModelError(f"a path, bytes or a ModelProto is needed, not {type(source).__name__}")
    if data[4:8] == b"TFL3":
        from .tflite import import_tflite

        return import_tflite(data, name)
    model = onnx_model.parse(data)
    if model is None:
        raise ModelError(f"not an ONNX or TFLite model: {_guess_format(data[:512])}")
    del data  # the weights are about to be copied once more
    return onnx_model.import_onnx(model, name, path)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = file.read(size or MAX_MODEL_BYTES + 1) if size <= MAX_MODEL_BYTES else b""
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot be read: {getattr(error, 'strerror', error)}") from error
    if max(size, len(data)) > MAX_MODEL_BYTES:
        raise ModelError(f"larger than the limit of {MAX_MODEL_BYTES >> 30} GiB for a model file")
    return data


def _guess_format(head: bytes) -> str:
    """Say what a file that is no model seems to be, for the error message."""
    if not head:
        return "it is empty"
    if head[8:12] in (b"4TIE", b"EIT4") or head.startswith((b"ARMNN_V1", SIGNATURE)):
        return "it is a profiling capture; open it with `layertap report`"
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    found = (what for magic, what in _OTHER_FORMATS.items() if start.startswith(magic))
    return next(found, "it is damaged, cut short, or of another format")
