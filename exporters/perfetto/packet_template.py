"""Encodes inferences in bulk, by copying a template of packets and overwriting its numbers.

Protobuf lets a varint be longer than it needs to be, so each number gets nine bytes.
"""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent
from perfetto.trace_builder.proto_builder import TraceProtoBuilder

from ...pipe.model import Column
from .slices import Slices

_PLACEHOLDER = 1 << 56
"""The least number that takes nine bytes."""
_SHIFTS = np.arange(0, 63, 7)
_CONTINUES = np.array([0x80] * 8 + [0], np.uint8)


class Template:
    """The packets of the inferences that have the same slices and arguments as that at `index`."""

    def __init__(self, slices: Slices, index: int) -> None:
        self._slices, self._events = slices, list(slices.events(index))
        self._present = slices.numbers[index] >= 0
        self._time_columns = [slices.time_column(*event) for event in self._events]
        columns = []
        for (slot, begins), time_column in zip(self._events, self._time_columns, strict=True):
            arguments = slices.arguments.get(slot, ()) if begins else ()
            columns += [time_column, *(column for _, column in arguments if self._present[column])]
        self._columns = np.array(columns)
        self._blanks: dict[int, tuple[NDArray[np.uint8], Column]] = {}

    def fitting(self, indices: list[int]) -> list[int]:
        """Those of the inferences whose slices all fit on one track of their thread."""
        if any(self._slices.devices[slot] is not None for slot, _ in self._events[1:-1]):
            return []
        times_ns = self._slices.numbers[np.ix_(indices, self._time_columns)]
        in_order = np.asarray((np.diff(times_ns) >= 0).all(axis=1))
        return [index for index, fits in zip(indices, in_order.tolist(), strict=True) if fits]

    def fill(self, indices: list[int], track: int, offset_ns: int) -> list[bytes]:
        """Encode the packets of each of these inferences."""
        if track not in self._blanks:
            blank, other = (self._packets(track, n) for n in (_PLACEHOLDER, _PLACEHOLDER + 1))
            self._blanks[track] = blank, np.flatnonzero(blank != other)[:, None] + np.arange(9)
        blank, places = self._blanks[track]
        offsets_ns = np.where(self._columns < self._slices.first_argument, offset_ns, 0)
        numbers = np.maximum(self._slices.numbers[indices][:, self._columns] + offsets_ns, 0)
        copies = np.tile(blank, (len(indices), 1))
        copies[:, places] = (numbers[..., None] >> _SHIFTS).astype(np.uint8) & 0x7F | _CONTINUES
        return [copy.tobytes() for copy in copies]

    def _packets(self, track: int, number: int) -> NDArray[np.uint8]:
        """The packets of one inference in which every varying number is `number`."""
        builder, numbers = TraceProtoBuilder(), np.where(self._present, number, -1).tolist()
        for slot, begins in self._events:
            packet = builder.trace.packet.add(timestamp=number, trusted_packet_sequence_id=1)
            packet.track_event.track_uuid = track
            if begins:
                self._slices.begin(packet.track_event, slot, numbers)
            else:
                packet.track_event.type = TrackEvent.TYPE_SLICE_END
        return np.frombuffer(builder.serialize(), np.uint8)


def templates_of(slices: Slices, least: int) -> dict[int, Template]:
    """The template of each inference that has one, which takes `least` inferences that are alike.

    One with a wait, an error or a trace id has none.
    """
    runs = slices.runs
    plain = (runs.wait_ns <= 0) & ~runs.trace_id.any(axis=1)
    plain[list(runs.errors)] = False
    present = np.hstack([slices.timeline.shown, slices.numbers[:, slices.first_argument :] >= 0])
    patterns = np.packbits(present, axis=1)
    alike = defaultdict(list)
    for index in np.flatnonzero(plain).tolist():
        alike[patterns[index].tobytes()].append(index)
    found: dict[int, Template] = {}
    for indices in alike.values():
        if len(indices) >= least:
            template = Template(slices, indices[0])
            found |= dict.fromkeys(template.fitting(indices), template)
    return found
