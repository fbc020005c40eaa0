"""Reads an ONNX model's tensors. External data never comes from outside the model's folder."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from ...errors import ModelError
from ..graph import Tensor
from ..graph.shape_inference import check_size
from ..limits import MAX_WEIGHT_EXPANSION, SPARE_BYTES


class WeightReader:
    """Reads the tensors of the model at `path` (None if it has no file), within size limits."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._files: set[Path] = set()
        self._bytes_left = SPARE_BYTES

    def dense(self, tensor: onnx.TensorProto) -> NDArray[Any]:
        dtype = _checked_type(tensor, tuple(tensor.dims))
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = self._external(tensor, math.prod(tensor.dims) * dtype.itemsize)
            tensor = onnx.TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data
            )
        try:
            return numpy_helper.to_array(tensor)
        except ValueError as error:
            raise ModelError(
                f"the data of tensor {tensor.name!r} does not fit its shape"
            ) from error

    def sparse(self, tensor: onnx.SparseTensorProto) -> NDArray[Any]:
        shape = tuple(tensor.dims)
        dtype = _checked_type(tensor.values, shape)
        values = self.dense(tensor.values)
        indices = self.dense(tensor.indices) if values.size else np.zeros(0, np.int64)
        self._charge(math.prod(shape) * dtype.itemsize, stored=values.nbytes + indices.nbytes)
        whole = np.full(shape, "", dtype) if dtype.kind == "O" else np.zeros(shape, dtype)
        try:
            flat = np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices
            if flat.shape != values.shape or flat.min(initial=0) < 0:
                raise IndexError
            whole.reshape(-1)[flat] = values
        except (IndexError, ValueError) as error:
            raise ModelError(
                f"the indices of sparse tensor {tensor.values.name!r} do not fit its shape"
            ) from error
        return whole

    def _charge(self, made: int, stored: int) -> None:
        """Count unpacked bytes against the expansion budget, which stored bytes add to."""
        self._bytes_left += MAX_WEIGHT_EXPANSION * stored - made
        if self._bytes_left < 0:
            raise ModelError(
                f"its weights take {MAX_WEIGHT_EXPANSION} times more than its files hold"
            )

    def _external(self, tensor: onnx.TensorProto, most: int) -> bytes:
        """Read at most `most` bytes of external data from a file within the model's folder."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        where = f"tensor {tensor.name!r} is stored in {location!r}"
        if self._path is None:
            raise ModelError(f"{where}; load the model from its path, so that this can be found")
        file = (self._path.parent / location).resolve()
        # A download cache makes both files links into one store, which is then the model's folder.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        if ".." in Path(location).parts or not any(map(file.is_relative_to, folders)):
            raise ModelError(f"{where}, which is outside the model's folder")
        if not file.is_file():
            raise ModelError(f"{where}, which is missing")
        length = int(entries.get("length") or most)
        if not 0 <= length <= most:
            raise ModelError(f"{where} with a length of {length}, which does not fit its shape")
        try:
            size = file.stat().st_size
            self._charge(min(length, size), stored=0 if file in self._files else size)
            self._files.add(file)
            with file.open("rb") as stream:
                stream.seek(int(entries.get("offset") or 0))
                data = stream.read(min(length, size))
        except (OSError, OverflowError) as error:
            raise ModelError(f"{where}, which cannot be read: {error}") from error
        if entries.get("length") and len(data) < length:
            raise ModelError(f"{where}, which is cut short")
        return data


def _checked_type(tensor: onnx.TensorProto, shape: tuple[int, ...]) -> np.dtype[Any]:
    if tensor.data_type not in helper.get_all_tensor_dtypes() or min(shape, default=0) < 0:
        raise ModelError(f"tensor {tensor.name!r} has an unknown type or a negative size")
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
    check_size(tensor.name, Tensor(shape, dtype))
    return dtype
