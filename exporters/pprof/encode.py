"""Writes stacks of names with their values in the format of pprof's `profile.proto`.

No Python package ships that schema, and the few messages needed here hold only numbers and text.
"""

import gzip
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

_VALUE_TYPES = ("calls", "count"), ("wall", "nanoseconds")

# The fields of the message Profile.
_SAMPLE_TYPE, _SAMPLE, _MAPPING, _LOCATION, _FUNCTION, _STRING = range(1, 7)
_TIME_NANOS, _DURATION_NANOS, _PERIOD_TYPE, _PERIOD = range(9, 13)
_HAS_FUNCTIONS = 7  # of Mapping. Without it, pprof looks for a program to take names from.

_Field = tuple[int, int | bytes]


@dataclass(frozen=True, slots=True)
class Sample:
    """The calls and the own time of the last frame of a stack."""

    stack: Sequence[str]
    """The outermost frame first."""
    calls: int
    total_ns: int
    labels: Mapping[str, str]


def encode(samples: Iterable[Sample], start_unix_ns: int, duration_ns: int) -> bytes:
    """Return a profile, compressed with gzip as its readers expect."""
    strings: dict[str, int] = {"": 0}
    frames: dict[str, int] = {}

    def text(value: str) -> int:
        return strings.setdefault(value, len(strings))

    def pair(key: str, value: str) -> bytes:
        """A ValueType or a Label."""
        return _message((1, text(key)), (2, text(value)))

    def sample_fields(sample: Sample) -> Iterator[_Field]:
        ids = [frames.setdefault(name, len(frames) + 1) for name in reversed(sample.stack)]
        yield 1, b"".join(map(_varint, ids))
        yield 2, _varint(sample.calls) + _varint(sample.total_ns)
        yield from ((3, pair(*label)) for label in sample.labels.items())

    fields: list[_Field] = [(_SAMPLE_TYPE, pair(*kind)) for kind in _VALUE_TYPES]
    fields += [(_SAMPLE, _message(*sample_fields(sample))) for sample in samples]
    fields.append((_MAPPING, _message((1, 1), (_HAS_FUNCTIONS, 1))))
    for name, number in frames.items():  # a frame is one function, at one location in mapping 1
        fields.append((_LOCATION, _message((1, number), (2, 1), (4, _message((1, number))))))
        fields.append((_FUNCTION, _message((1, number), (2, text(name)))))
    fields += [(_TIME_NANOS, start_unix_ns), (_DURATION_NANOS, duration_ns)]
    fields += [(_PERIOD_TYPE, pair(*_VALUE_TYPES[-1])), (_PERIOD, 1)]
    fields += [(_STRING, value.encode(errors="backslashreplace")) for value in strings]
    return gzip.compress(_message(*fields), mtime=0)


def _message(*fields: _Field) -> bytes:
    return b"".join(
        _varint(number << 3) + _varint(value)
        if isinstance(value, int)
        else _varint(number << 3 | 2) + _varint(len(value)) + value
        for number, value in fields
    )


def _varint(value: int) -> bytes:
    value &= (1 << 64) - 1
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
