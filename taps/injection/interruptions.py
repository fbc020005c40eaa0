"""Tells the program's exceptions from ours, where a tap catches all of them.

A signal handler runs inside whatever code was running. If that was ours, what the handler raises,
such as a timeout, must still reach the program.
"""

import itertools
import traceback
from types import FrameType


def pass_on_interruption(error: Exception) -> None:
    """Raise `error` again if a signal handler raised it."""
    if error.__traceback__ is None or error.__traceback__.tb_next is None:
        return
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(itertools.starmap(_is_given, itertools.pairwise(frames))):
        raise error


def _is_given(interrupted: FrameType, frame: FrameType) -> bool:
    """Whether `frame` has the one before it as an argument, which only a handler has."""
    values = frame.f_locals.values()
    packed = (item for value in values if type(value) is tuple for item in value)
    return any(value is interrupted for value in itertools.chain(values, packed))
