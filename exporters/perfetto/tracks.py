"""Declares tracks, and keeps slices that overlap in time off the same one.

Perfetto pairs each end with the latest open beginning on its track. Slices that overlap without
nesting load with no error, and with each other's durations.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...pipe.model import Counter, Process
from ..names import exportable

PID_LIMIT = 1 << 22
"""Linux's process and thread ids are below this."""


@dataclass(slots=True)
class _Lane:
    """One of the tracks of a thread or device, and when its latest slice ends."""

    uuid: int
    busy_until_ns: int


@dataclass(slots=True)
class ProcessTracks:
    """The tracks declared for one process, and its offset to Unix time."""

    uuid: int
    pid: int
    offset_ns: int
    lanes: dict[int | str, list[_Lane]] = field(default_factory=dict)
    """By thread id or device name."""
    counters: dict[tuple[str, Counter | str], int] = field(default_factory=dict)
    """By runtime id and counter, as each service of a process has its own."""


class Tracks:
    """Declares a trace's tracks as they are needed.

    `add_packet` appends a packet to the trace, and returns it to be filled in.
    """

    def __init__(self, add_packet: Callable[[], Any]) -> None:
        self._add_packet = add_packet
        self._uuids = itertools.count(1)
        self._pids: set[int] = set()
        self._tids: set[int] = set()

    def process(self, process: Process, offset_ns: int) -> ProcessTracks:
        """Declare a process's track, under a pid that is unique in the trace."""
        # Perfetto would merge two processes with one id, as containers' first processes have.
        ids = itertools.count(process.pid % PID_LIMIT or PID_LIMIT, PID_LIMIT)
        pid = next(pid for pid in ids if pid not in self._pids)
        if pid >= 2**31:
            pid = next(pid for pid in itertools.count(PID_LIMIT) if pid not in self._pids)
        self._pids.add(pid)
        track = self._declare()
        track.process.pid = pid
        track.process.process_name = exportable(process.service or process.name)
        track.process.process_labels.append(exportable(f"{process.host} pid {process.pid}".strip()))
        return ProcessTracks(track.uuid, pid, offset_ns)

    def lane(self, process: ProcessTracks, owner: int | str, start_ns: int, end_ns: int) -> int:
        """Reserve a track of a thread or device from `start_ns` to `end_ns`; return its uuid."""
        lanes = process.lanes.setdefault(owner, [])
        for lane in lanes:
            if lane.busy_until_ns <= start_ns:
                lane.busy_until_ns = end_ns
                return lane.uuid
        track = self._declare()
        if isinstance(owner, int) and 0 < owner < PID_LIMIT and owner not in self._tids:
            self._tids.add(owner)
            track.thread.pid, track.thread.tid = process.pid, owner
        else:
            name = f"thread {owner}" if isinstance(owner, int) else exportable(owner)
            track.parent_uuid = process.uuid
            track.name = f"{name} ({len(lanes) + 1})" if lanes else name
        lanes.append(_Lane(track.uuid, end_ns))
        return lanes[-1].uuid

    def counter(self, process: ProcessTracks, runtime_id: str, counter: Counter | str) -> int:
        """The uuid of a counter's track, which is declared at its first use."""
        if (runtime_id, counter) not in process.counters:
            track = self._declare()
            track.parent_uuid = process.uuid
            track.counter.SetInParent()
            if isinstance(counter, str):
                track.name = exportable(counter)
            else:
                core = None if counter.core is None else f"core {counter.core}"
                parts = counter.category, counter.device, core, counter.name
                track.name = exportable(" / ".join(filter(None, parts)))
                if counter.units:
                    track.counter.unit_name = exportable(counter.units)
            process.counters[runtime_id, counter] = track.uuid
        return process.counters[runtime_id, counter]

    def _declare(self) -> Any:
        track = self._add_packet().track_descriptor
        track.uuid = next(self._uuids)
        return track
