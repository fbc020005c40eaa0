"""The compiled fast path for a busy timeline: it extracts whole inferences and executions.

It recognises only the exact patterns, within one packet. Whatever else it meets is left, as spans
of bytes, for `TimelineReader`, which can read everything without it.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ....model import Column

Words = NDArray[np.uint32]
Guids = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

# Compiled code freezes these, and its cache would not notice an edit to another file.
TIMELINE, MAX_BODY_BYTES = 0x0401_0000, 64 << 10
LABEL, ENTITY, EVENT_CLASS, RELATIONSHIP, EVENT = range(5)
RETENTION_LINK, EXECUTION_LINK, LABEL_LINK = 0, 1, 3
EXECUTION_WORDS, OPENING_WORDS, EVENT_WORDS = 65, 39, 16


def scan(data: bytes, at: int, guids: Guids) -> tuple[int, Column, Column, Column]:
    """Read the whole timeline packets that start at `at`.

    Returns the offset after them, their inferences, their executions, and the spans left over as
    (packet, start, end). An inference is (GUID, network, thread, start, end, plain), where plain
    says that no span lies between its opening and the next.
    """
    words = np.frombuffer(data, np.uint32, (len(data) - at) // 4, at)
    used, runs, rows, spans = _scan(words, guids)
    return at + 4 * used, runs, rows, at + 4 * spans


def prepare() -> None:
    """Load or compile the scanner now, which takes from one to several seconds."""
    scan(bytes(9), 1, (0,) * 7)


def _compiled(function: Function) -> Function:
    """Compile with numba, cached if possible.

    Inlining spares each call an atomic reference count.
    """
    try:
        return cast(Function, njit(cache=True, nogil=True, forceinline=True)(function))
    except RuntimeError:  # no folder for the cache can be written
        return cast(Function, njit(nogil=True, forceinline=True)(function))


@_compiled
def _int64_at(words: Words, at: int) -> int:
    return int(np.int64(words[at]) | np.int64(words[at + 1]) << 32)


@_compiled
def _relates(words: Words, at: int, link: int, tail: int, attribute: int) -> bool:
    return bool(
        words[at] == RELATIONSHIP
        and words[at + 1] == link
        and _int64_at(words, at + 6) == tail
        and _int64_at(words, at + 8) == attribute
    )


@_compiled
def _is_event(words: Words, at: int, owner: int, event_class: int) -> bool:
    return bool(
        words[at] == EVENT
        and _relates(words, at + 6, EXECUTION_LINK, _int64_at(words, at + 4), event_class)
        and _int64_at(words, at + 10) == owner
    )


@_compiled
def _is_typed(words: Words, at: int, kind: int, type_label: int) -> bool:
    return bool(
        words[at] == ENTITY
        and _relates(words, at + 3, LABEL_LINK, kind, type_label)
        and _int64_at(words, at + 7) == _int64_at(words, at + 1)
    )


@_compiled
def _is_execution(words: Words, at: int, guids: Guids) -> bool:
    type_label, _, execution, child, execution_of, start, end = guids
    guid = _int64_at(words, at + 1)
    return bool(
        _is_typed(words, at, execution, type_label)
        and _relates(words, at + 13, RETENTION_LINK, guid, child)
        and _relates(words, at + 23, RETENTION_LINK, guid, execution_of)
        and _is_event(words, at + 33, guid, start)
        and _is_event(words, at + 49, guid, end)
        and 0 <= _int64_at(words, at + 34) <= _int64_at(words, at + 50)
    )


@_compiled
def _is_opening(words: Words, at: int, guids: Guids) -> bool:
    type_label, inference, _, _, execution_of, start, _ = guids
    guid = _int64_at(words, at + 1)
    return bool(
        _is_typed(words, at, inference, type_label)
        and _relates(words, at + 13, RETENTION_LINK, guid, execution_of)
        and _is_event(words, at + 23, guid, start)
    )


@_compiled
def _after_message(words: Words, at: int, end: int) -> int:
    message = words[at]
    if message == LABEL and at + 3 < end:
        return min(at + 4 + (int(words[at + 3]) + 3) // 4, end)
    if ENTITY <= message <= EVENT:
        return min(at + (0, 3, 5, 10, 6)[message], end)
    return end


@_compiled
def _extent(words: Words) -> int:
    """How many words the whole timeline packets at the start of `words` take."""
    at = 0
    while at + 2 <= len(words) and words[at] == TIMELINE:
        size = int(words[at + 1])
        if size % 4 or size > MAX_BODY_BYTES or at + 2 + size // 4 > len(words):
            break
        at += 2 + size // 4
    return at


@_compiled
def _scan(words: Words, guids: Guids) -> tuple[int, Column, Column, Column]:
    extent = _extent(words)
    runs = np.empty((extent // OPENING_WORDS + 1, 6), np.int64)
    rows = np.empty((extent // EXECUTION_WORDS + 1, 5), np.int64)
    spans = np.empty((extent // 3 + 1, 3), np.int64)
    at = run = row = span = 0
    while at < extent:
        packet, end = at, at + 2 + int(words[at + 1]) // 4
        at += 2
        while at < end:
            if at + EXECUTION_WORDS <= end and _is_execution(words, at, guids):
                for column, offset in enumerate((17, 1, 27, 34, 50)):
                    rows[row, column] = _int64_at(words, at + offset)
                row, at = row + 1, at + EXECUTION_WORDS
            elif at + OPENING_WORDS <= end and _is_opening(words, at, guids):
                runs[run, 0], runs[run, 1] = _int64_at(words, at + 1), _int64_at(words, at + 17)
                runs[run, 2], runs[run, 3] = words[at + 26], _int64_at(words, at + 24)
                runs[run, 4], runs[run, 5] = -1, True
                run, at = run + 1, at + OPENING_WORDS
            elif (
                run and at + EVENT_WORDS <= end and _is_event(words, at, runs[run - 1, 0], guids[6])
            ):
                runs[run - 1, 4] = _int64_at(words, at + 1)
                at += EVENT_WORDS
            else:
                if not span or spans[span - 1, 2] != at:
                    spans[span, 0], spans[span, 1] = packet, at
                    span += 1
                if run:
                    runs[run - 1, 5] = False
                at = spans[span - 1, 2] = _after_message(words, at, end)
    return extent, runs[:run], rows[:row], spans[:span]
