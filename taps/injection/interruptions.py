"""Tells the program's exceptions from ours, where a tap catches all of them.

A signal handler runs inside whatever code was running. If that was ours, what the handler raises,
such as a timeout, must still reach the program.
"""

import itertools
import traceback
from types import FrameType


def pass_on_interruption(error: BaseException) -> None:
    """Raise what a signal handler raised: `error`, or the one that our clean-up failed after."""
    if _is_from_handler(error):
        raise error
    earlier = error.__context__
    if earlier is not None and _frames(earlier)[:1] == _frames(error)[-1:]:
        pass_on_interruption(earlier)


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _is_from_handler(error: BaseException) -> bool:
    return any(itertools.starmap(_is_given, itertools.pairwise(_frames(error))))


def _is_given(interrupted: FrameType, frame: FrameType) -> bool:
    """Whether `frame` has the one before it as an argument, which only a handler has."""
    values = frame.f_locals.values()
    packed = (item for value in values if type(value) is tuple for item in value)
    return any(value is interrupted for value in itertools.chain(values, packed))
