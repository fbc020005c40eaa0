"""`OrtValue`: onnxruntime's handle on a tensor, here always around a numpy array."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from ...errors import InputError
from ..graph import TensorInfo


def dtype_of(element_type: Any) -> np.dtype[Any]:
    """The numpy type for a numpy type, or for the number of an ONNX one."""
    is_number = isinstance(element_type, int)
    dtype: np.dtype[Any] = np.dtype(
        helper.tensor_dtype_to_np_dtype(element_type) if is_number else element_type
    )
    return dtype


class OrtValue:
    """A tensor, sequence or map. One that is said to be on a GPU is copied there by each call."""

    def __init__(self, value: Any, device_type: str = "cpu") -> None:
        self._value, self._device_type = value, device_type

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        """On the CPU the value shares the array's memory. For another device it is a copy."""
        return cls(np.array(numpy_obj, copy=device_type != "cpu" or None, order="C"), device_type)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], onnx_element_type: int) -> Self:
        """The array's bits as another type of the same size, such as bfloat16."""
        return cls(np.ascontiguousarray(data).view(dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        return cls(np.zeros(shape, dtype_of(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any) -> Self:
        return cls(np.from_dlpack(data))

    def numpy(self) -> NDArray[Any]:
        if not isinstance(self._value, np.ndarray):
            raise InputError(f"this OrtValue holds a {type(self._value).__name__}, not a tensor")
        return self._value

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        """Such as `tensor(float)`."""
        return TensorInfo("", None, self.numpy().dtype).type

    def element_type(self) -> int:
        """The number of its ONNX type."""
        return int(helper.np_dtype_to_tensor_dtype(self.numpy().dtype))

    def device_name(self) -> str:
        return self._device_type

    def data_ptr(self) -> int:
        """Its address in the host's memory."""
        if self._device_type != "cpu":
            raise InputError(f"layertap has no address on {self._device_type!r} to give")
        return int(self.numpy().ctypes.data)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def update_inplace(self, data: "NDArray[Any] | OrtValue") -> None:
        """Copy new content of the same size and type into this value's memory."""
        ours, given = self.numpy(), np.asarray(data)
        if (given.size, given.dtype) != (ours.size, ours.dtype):
            raise InputError(f"{given.dtype} {given.shape} does not fit {ours.dtype} {ours.shape}")
        ours[...] = given.reshape(ours.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


def unwrapped(value: Any) -> Any:
    """What an OrtValue holds; anything else as it is."""
    return value._value if isinstance(value, OrtValue) else value
