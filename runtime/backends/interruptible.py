"""How a runner lets another thread stop it between two layers."""

from typing import Protocol, runtime_checkable

INTERRUPTED = "the inference was interrupted"


@runtime_checkable
class Interruptible(Protocol):
    def interrupt(self, stop: bool) -> None:
        """While `stop` holds, `run` raises ExecutionError before its next layer."""
