"""The sink that streams every inference and counter reading into a Perfetto trace."""

import contextlib
import io
import os
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent
from perfetto.trace_builder.proto_builder import TraceProtoBuilder

from ...errors import CaptureError
from ...pipe.fork import restart_after_fork
from ...pipe.model import Batch, Inferences, Plan, Workload
from ..names import exportable
from .packet_template import fill_template, fits_template
from .tracks import ProcessTracks, Tracks

PACKETS_PER_WRITE = 16_384
BULK_PAYS_FROM = 8
"""How many inferences of one plan a batch needs for a template to be worth making."""


class PerfettoExporter:
    """A sink that writes the file `path`. A forked child writes `NAME.PID.SUFFIX` beside it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._first_path = self._path = Path(path).absolute()
        self._file: io.FileIO | None = None
        self._closed = False
        self._failure: str | None = None
        self._start()
        self._flush()
        restart_after_fork(self._restart_in_child)

    def _start(self) -> None:
        self._builder, self._has_pending = TraceProtoBuilder(), False
        self._pieces: list[bytes] = []
        self._tracks = Tracks(self._packet)
        self._processes: dict[str, ProcessTracks] = {}
        self._flows = 0

    def _restart_in_child(self) -> None:
        if self._file is not None:
            self._file.close()  # it has no buffer, so this writes nothing
        self._file = None
        self._path = self._first_path.with_stem(f"{self._first_path.stem}.{os.getpid()}")
        self._start()

    def write(self, batch: Batch) -> None:
        if self._failure and batch.inferences:
            raise CaptureError(self._failure)
        if self._closed:
            return
        runtime_id = batch.process.runtime_id
        if runtime_id not in self._processes:
            if not (batch.inferences or batch.counters or batch.dropped):
                return
            # One offset for good: a renewed anchor would move slices onto each other.
            offset_ns = batch.anchor.offset_ns if batch.anchor else 0
            self._processes[runtime_id] = self._tracks.process(batch.process, offset_ns)
        process = self._processes[runtime_id]

        layers = {runs: _layer_events(runs.plan) for runs in batch.inferences}
        order = [
            (start_ns, index, runs)
            for runs in batch.inferences
            for index, start_ns in enumerate(runs.start_ns.tolist())
        ]
        order.sort(key=lambda entry: entry[0])
        in_bulk = {runs: fits_template(runs) for runs in layers if len(runs) >= BULK_PAYS_FROM}
        at_once = PACKETS_PER_WRITE // (2 + 2 * max(map(len, layers.values()), default=0)) + 1
        for first in range(0, len(order), at_once):
            self._add_inferences(process, order[first : first + at_once], layers, in_bulk)
            self._flush()
        for sample in batch.counters:
            event = self._event(
                process, self._tracks.counter(process, sample.counter), sample.time_ns
            )
            event.type = TrackEvent.TYPE_COUNTER
            event.double_counter_value = sample.value * sample.counter.multiplier
        if batch.anchor and (dropped := sum(batch.dropped.values())):
            track = self._tracks.counter(process, "dropped inferences")
            event = self._event(process, track, order[0][0] if order else batch.anchor.stamp_ns)
            event.type, event.counter_value = TrackEvent.TYPE_COUNTER, dropped
        self._flush()

    def close(self) -> None:
        self._closed = True
        if self._file is not None:
            self._file.close()

    def _add_inferences(
        self,
        process: ProcessTracks,
        order: list[tuple[int, int, Inferences]],
        layers: Mapping[Inferences, list[Any]],
        in_bulk: Mapping[Inferences, NDArray[np.bool_]],
    ) -> None:
        """Encode inferences, from a template where one fits and else one by one.

        Packets keep their order, which settles a tie between one slice's end and another's start.
        """
        by_template: dict[tuple[Inferences, int, bool], dict[int, int]] = defaultdict(dict)
        for start_ns, index, runs in order:
            if runs not in in_bulk or not in_bulk[runs][index]:
                self._add_inference(process, runs, index, layers[runs])
                continue
            thread, end_ns = runs.thread_id.item(index), runs.end_ns.item(index)
            track = self._tracks.lane(process, thread, start_ns, end_ns)
            self._serialise_pending()
            by_template[runs, track, runs.cpu_ns.item(index) >= 0][len(self._pieces)] = index
            self._pieces.append(b"")
        for (runs, track, has_cpu_time), indices in by_template.items():
            template = partial(_template_packets, runs.plan, layers[runs], track, has_cpu_time)
            encoded = fill_template(template, runs, list(indices.values()), process.offset_ns)
            for place, piece in zip(indices, encoded, strict=True):
                self._pieces[place] = piece

    def _add_inference(
        self, process: ProcessTracks, runs: Inferences, index: int, layers: list[Any]
    ) -> None:
        """Encode one inference. Layers that overlap or ran on a device get separate tracks."""
        plan, thread = runs.plan, int(runs.thread_id[index])
        start_ns = int(runs.start_ns[index])
        end_ns = max(int(runs.end_ns[index]), start_ns)
        wait_ns = max(int(runs.wait_ns[index]), 0)
        track = self._tracks.lane(process, thread, start_ns - wait_ns, end_ns)
        if wait_ns:
            self._slice(
                process, track, _begin_event("wait", "wait", {}), start_ns - wait_ns, start_ns
            )

        cpu_ns = int(runs.cpu_ns[index])
        facts = {
            "sequence": int(runs.sequence[index]),
            "cpu_ns": cpu_ns if cpu_ns >= 0 else None,
            "error": runs.errors.get(index),
            "trace_id": runs.trace_id[index].tobytes().hex()
            if runs.trace_id[index].any()
            else None,
        }
        whole = self._event(process, track, start_ns)
        whole.MergeFrom(_begin_event(plan.network.name, "inference", facts))

        free_ns, linked = start_ns, False
        times = runs.layer_start_ns[index].tolist(), runs.layer_ns[index].tolist()
        for row, begin_event, from_ns, duration_ns in zip(
            plan.workloads, layers, *times, strict=True
        ):
            if duration_ns < 0:
                continue
            to_ns = from_ns + duration_ns
            if row.device is None and free_ns <= from_ns and to_ns <= end_ns:
                self._slice(process, track, begin_event, from_ns, free_ns := to_ns)
                continue
            aside = self._tracks.lane(process, row.device or thread, from_ns, to_ns)
            event = self._slice(process, aside, begin_event, from_ns, to_ns)
            if row.device and not linked and from_ns >= start_ns:  # an arrow to the device
                self._flows, linked = self._flows + 1, True
                whole.flow_ids.append(self._flows)
                event.terminating_flow_ids.append(self._flows)
        self._event(process, track, end_ns).type = TrackEvent.TYPE_SLICE_END

    def _slice(
        self, process: ProcessTracks, track: int, begin_event: Any, start_ns: int, end_ns: int
    ) -> Any:
        event = self._event(process, track, start_ns)
        event.MergeFrom(begin_event)
        self._event(process, track, end_ns).type = TrackEvent.TYPE_SLICE_END
        return event

    def _event(self, process: ProcessTracks, track: int, stamp_ns: int) -> Any:
        packet = self._packet()
        packet.timestamp = max(stamp_ns + process.offset_ns, 0)
        event = packet.track_event
        event.track_uuid = track
        return event

    def _packet(self) -> Any:
        self._has_pending = True
        return self._builder.trace.packet.add(trusted_packet_sequence_id=1)

    def _serialise_pending(self) -> None:
        """Serialise the packets built so far, and append them to `_pieces`."""
        if self._has_pending:
            self._pieces.append(self._builder.serialize())
            self._builder, self._has_pending = TraceProtoBuilder(), False

    def _flush(self) -> None:
        """Write what is encoded. On failure, truncate to the last whole write and close."""
        self._serialise_pending()
        data, self._pieces = memoryview(b"".join(self._pieces)), []
        written = 0
        try:
            self._file = self._file or io.FileIO(self._path, "w")
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError as error:
            if self._file is not None:
                with contextlib.suppress(OSError):
                    self._file.truncate(self._file.tell() - written)
            self.close()
            self._failure = f"cannot write {self._path}: {error.strerror}"
            raise CaptureError(self._failure) from error


def _template_packets(
    plan: Plan, layers: list[Any], track: int, has_cpu_time: bool, number: int
) -> bytes:
    """The packets of one inference in which every varying number is `number`."""
    facts = {"sequence": number, "cpu_ns": number if has_cpu_time else None}
    end, builder = TrackEvent(type=TrackEvent.TYPE_SLICE_END), TraceProtoBuilder()
    inside = (event for begin_event in layers for event in (begin_event, end))
    for event in (_begin_event(plan.network.name, "inference", facts), *inside, end):
        packet = builder.trace.packet.add(timestamp=number, trusted_packet_sequence_id=1)
        packet.track_event.MergeFrom(event)
        packet.track_event.track_uuid = track
    return bytes(builder.serialize())


def _layer_events(plan: Plan) -> list[Any]:
    """The begin event of each of a plan's layers."""

    def facts(row: Workload) -> Mapping[str, str | int | None]:
        return {"op": row.layer.op, "backend": row.backend, "flops": row.flops, "bytes": row.bytes}

    return [_begin_event(row.layer.name, "layer", facts(row)) for row in plan.workloads]


def _begin_event(name: str, category: str, facts: Mapping[str, str | int | None]) -> Any:
    """A slice's begin event, with `facts` as its debug annotations."""
    event = TrackEvent(
        type=TrackEvent.TYPE_SLICE_BEGIN, name=exportable(name), categories=[category]
    )
    for key, value in facts.items():
        if isinstance(value, str):
            event.debug_annotations.add(name=key, string_value=exportable(value))
        elif value is not None and value < 2**63:
            event.debug_annotations.add(name=key, int_value=value)
    return event
