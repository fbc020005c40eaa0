"""`IOBinding`: inputs and outputs that are named once, for any number of runs."""

import copy
import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from ..execution.signature import Signature
from .values import OrtValue, dtype_of, unwrapped


class IOBinding:
    """What `InferenceSession.io_binding` gives, for its `run_with_iobinding`."""

    def __init__(self, session: Any) -> None:
        self._signature: Signature = session._signature
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | str] = {}
        """The value to fill, or else the device on which a new one is said to be."""
        self._results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._signature.position(name, output=False)
        self._inputs[name] = unwrapped(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Read an input at an address, which must stay valid for as long as it is bound."""
        self.bind_cpu_input(name, _array_at(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._signature.position(name, output=True)
        self._outputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Write an output at an address or, with none, into a new array in each run."""
        self._signature.position(name, output=True)
        if buffer_ptr is None:
            self._outputs[name] = device_type
        elif element_type is None or shape is None:
            raise InputError(f"output {name!r} is given an address, so it needs a type and a shape")
        else:
            self._outputs[name] = OrtValue(_array_at(device_type, element_type, shape, buffer_ptr))

    def get_outputs(self) -> list[OrtValue]:
        """The latest run's outputs, in the order in which they were bound."""
        if self._results is None:
            raise InputError("there are no outputs yet: call run_with_iobinding first")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(unwrapped(value)) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = None

    def synchronize_inputs(self) -> None:
        """Do nothing: inputs are read when the run starts."""

    def synchronize_outputs(self) -> None:
        """Do nothing: a run returns only when its outputs are finished."""

    def _destinations(self) -> dict[str, Any]:
        """The arrays that the caller gave for outputs."""
        if not self._outputs:
            raise InputError("no output is bound")
        return {name: x.numpy() for name, x in self._outputs.items() if isinstance(x, OrtValue)}

    def _take(self, results: Sequence[Any]) -> None:
        """Keep the bound ones among all of a run's outputs."""
        self._results = [
            OrtValue(results[self._signature.position(name, output=True)], bound)
            if isinstance(bound, str)
            else bound
            for name, bound in self._outputs.items()
        ]


def _array_at(
    device_type: str, element_type: Any, shape: Sequence[int], address: int
) -> NDArray[Any]:
    if device_type != "cpu":
        raise InputError(
            f"an address on {device_type!r} cannot be bound, since GpuAcc runs on OpenCL: "
            "bind an OrtValue, or memory of the host"
        )
    dtype = dtype_of(element_type)
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address or dtype.hasobject:
        raise InputError(f"{dtype} {list(shape)} cannot be bound at address {address}")
    memory = memoryview((ctypes.c_byte * size).from_address(address))
    return np.frombuffer(memory, dtype).reshape(shape)
