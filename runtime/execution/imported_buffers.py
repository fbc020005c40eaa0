"""Wraps a caller's memory as arrays, with no copy, or says why that cannot be done."""

import itertools
import math
import mmap
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import BufferImportError, InputError, one_line
from ...pipe.arguments import check_kind
from ..graph import TensorInfo
from ..options import MemorySource
from .signature import fits, format_shape

_ids = itertools.count()


class ImportedBuffers:
    """The inputs, or the outputs, imported into one network. Each lives until it is cleared."""

    def __init__(self, infos: Sequence[TensorInfo], *, output: bool) -> None:
        self._infos, self._output, self._kind = infos, output, "output" if output else "input"
        self._arrays: dict[int, tuple[int, NDArray[Any]]] = {}

    def wrap(self, buffers: dict[int, Any], source: MemorySource) -> dict[int, NDArray[Any]]:
        """Wrap the buffers, keyed by position, as arrays on the same memory."""
        return {position: self._array(position, x, source) for position, x in buffers.items()}

    def add(self, buffers: dict[int, Any], source: MemorySource) -> list[int]:
        """Import all the buffers or none, and return their ids, which no network ever reuses."""
        check_kind("source", source, MemorySource)
        added = {next(_ids): entry for entry in self.wrap(buffers, source).items()}
        self._arrays.update(added)
        return list(added)

    def clear(self, ids: Iterable[int] | None) -> None:
        for imported in list(self._arrays) if ids is None else self._known(ids):
            self._arrays.pop(imported, None)

    def merge(self, ids: Iterable[int], given: dict[int, Any]) -> None:
        """Add the imported buffers to those given with a call."""
        for position, array in [self._arrays[imported] for imported in self._known(ids)]:
            if position in given:
                raise InputError(f"{self._kind} {self._infos[position].name!r} is given twice")
            given[position] = array

    def _known(self, ids: Iterable[int]) -> list[int]:
        ids = list(ids)
        if unknown := [imported for imported in ids if imported not in self._arrays]:
            raise InputError(f"this network has no imported {self._kind} with id {unknown[0]!r}")
        return ids

    def _array(self, position: int, buffer: Any, source: MemorySource) -> NDArray[Any]:
        info = self._infos[position]
        try:
            if info.dtype is None or info.dtype.hasobject:
                raise ValueError("it is not a tensor of numbers")
            if source is MemorySource.UNDEFINED:
                raise ValueError("no memory source was named")
            if source is MemorySource.DMA_BUF:
                buffer = _mapped(buffer, self._output)
            return _checked(_viewed(buffer, info), info, self._output)
        except (BufferError, OSError, OverflowError, RuntimeError, TypeError, ValueError) as error:
            raise BufferImportError(
                f"{self._kind} {info.name!r} cannot be imported: {one_line(error)}"
            ) from error


def _mapped(file: Any, writable: bool) -> mmap.mmap:
    descriptor = file.fileno() if hasattr(file, "fileno") else file
    if not isinstance(descriptor, int):
        raise TypeError(f"a file descriptor is needed, not a {type(file).__name__}")
    size = os.fstat(descriptor).st_size
    try:
        return mmap.mmap(
            descriptor, size, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        )
    except PermissionError:
        raise ValueError("the file descriptor is read-only or write-only") from None


def _viewed(buffer: Any, info: TensorInfo) -> NDArray[Any]:
    """View an array, a DLPack object or a buffer as an array, shaping a flat one as `info`."""
    if isinstance(buffer, np.ndarray):
        return buffer.view(np.ndarray)  # a view, so that the caller cannot reshape ours
    if hasattr(buffer, "__dlpack__"):
        return np.from_dlpack(buffer)
    try:
        view = memoryview(buffer)
    except TypeError:
        raise TypeError(f"a {type(buffer).__name__} has neither a buffer nor DLPack") from None
    if view.ndim != 1 or not view.c_contiguous:
        return np.asarray(view)
    flat = np.frombuffer(view, info.dtype) if view.format in "Bc" else np.asarray(view)
    sizes = [size if isinstance(size, int) else -1 for size in info.shape or (None,)]
    if sizes.count(-1) > 1:
        raise ValueError(
            f"a flat buffer does not tell the sizes of {format_shape(info)}; give an array"
        )
    fixed = abs(math.prod(sizes))
    if flat.size % max(fixed, 1) if -1 in sizes else flat.size != fixed:
        raise ValueError(
            f"its size, {flat.nbytes} bytes, does not suit {info.dtype} {format_shape(info)}"
        )
    return flat.reshape(sizes if info.shape != () else ())


def _checked(array: NDArray[Any], info: TensorInfo, writable: bool) -> NDArray[Any]:
    if array.dtype != info.dtype:
        raise ValueError(f"its type is {array.dtype}, not {info.dtype}")
    if not fits(array.shape, info):
        raise ValueError(f"its shape is {list(array.shape)}, not {format_shape(info)}")
    if not array.flags.c_contiguous:
        raise ValueError(f"its strides, {array.strides}, are not those of C order")
    if not array.flags.aligned:
        raise ValueError(f"its address lacks the alignment of {array.dtype.alignment} bytes")
    if writable and not array.flags.writeable:
        raise ValueError("it is read-only")
    return array
