"""onnxruntime's exceptions, as names for those that layertap raises for the same faults."""

from ....errors import (
    BackendError,
    ExecutionError,
    InputError,
    LayertapError,
    ModelError,
    UnsupportedOperatorError,
)


class NoSuchFile(ModelError):
    """The model's file does not exist."""


Fail = LayertapError
InvalidArgument = InputError
InvalidGraph = InvalidProtobuf = NoModel = ModelError
NotImplemented = UnsupportedOperatorError
RuntimeException = ExecutionError
EPFail = EngineError = BackendError
