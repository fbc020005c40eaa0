"""The sink that streams every inference and counter reading into a Perfetto trace."""

import contextlib
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent
from perfetto.trace_builder.proto_builder import TraceProtoBuilder

from ...errors import CaptureError
from ...pipe.fork import restart_after_fork
from ...pipe.model import Batch, Inferences, Plan, Workload
from ..text import exportable
from .tracks import ProcessTracks, Tracks

PACKETS_PER_WRITE = 8192


class PerfettoExporter:
    """A sink that writes the file `path`. A forked child writes `NAME.PID.SUFFIX` beside it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._first_path = self._path = Path(path).absolute()
        self._file: io.FileIO | None = None
        self._closed = False
        self._start()
        self._flush()
        restart_after_fork(self._leave_to_parent)

    def _start(self) -> None:
        self._builder = TraceProtoBuilder()
        self._tracks = Tracks(self._packet)
        self._processes: dict[str, ProcessTracks] = {}
        self._flows = 0

    def _leave_to_parent(self) -> None:
        if self._file is not None:
            self._file.close()  # it has no buffer, so this writes nothing
        self._file = None
        self._path = self._first_path.with_stem(f"{self._first_path.stem}.{os.getpid()}")
        self._start()

    def write(self, batch: Batch) -> None:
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
        for _, index, runs in sorted(order, key=lambda entry: entry[0]):
            self._inference(process, runs, index, layers[runs])
            if len(self._builder.trace.packet) >= PACKETS_PER_WRITE:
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

    def _inference(
        self, process: ProcessTracks, runs: Inferences, index: int, layers: list[Any]
    ) -> None:
        plan, thread = runs.plan, int(runs.thread_id[index])
        start_ns = int(runs.start_ns[index])
        end_ns = max(int(runs.end_ns[index]), start_ns)
        wait_ns = max(int(runs.wait_ns[index]), 0)
        track = self._tracks.lane(process, thread, start_ns - wait_ns, end_ns)
        if wait_ns:
            self._slice(
                process, track, _beginning("wait", "wait", {}), start_ns - wait_ns, start_ns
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
        whole.MergeFrom(_beginning(plan.network.name, "inference", facts))

        free_ns, linked = start_ns, False
        times = runs.layer_start_ns[index].tolist(), runs.layer_ns[index].tolist()
        for row, beginning, from_ns, duration_ns in zip(
            plan.workloads, layers, *times, strict=True
        ):
            if duration_ns < 0:
                continue
            to_ns = from_ns + duration_ns
            if row.device is None and free_ns <= from_ns and to_ns <= end_ns:
                self._slice(process, track, beginning, from_ns, free_ns := to_ns)
                continue
            aside = self._tracks.lane(process, row.device or thread, from_ns, to_ns)
            event = self._slice(process, aside, beginning, from_ns, to_ns)
            if row.device and not linked and from_ns >= start_ns:  # an arrow to the device
                self._flows, linked = self._flows + 1, True
                whole.flow_ids.append(self._flows)
                event.terminating_flow_ids.append(self._flows)
        self._event(process, track, end_ns).type = TrackEvent.TYPE_SLICE_END

    def _slice(
        self, process: ProcessTracks, track: int, beginning: Any, start_ns: int, end_ns: int
    ) -> Any:
        event = self._event(process, track, start_ns)
        event.MergeFrom(beginning)
        self._event(process, track, end_ns).type = TrackEvent.TYPE_SLICE_END
        return event

    def _event(self, process: ProcessTracks, track: int, stamp_ns: int) -> Any:
        packet = self._packet()
        packet.timestamp = max(stamp_ns + process.offset_ns, 0)
        event = packet.track_event
        event.track_uuid = track
        return event

    def _packet(self) -> Any:
        packet = self._builder.add_packet()
        packet.trusted_packet_sequence_id = 1
        return packet

    def _flush(self) -> None:
        """Write whole inferences. After a failure the file ends at the last of them, for good."""
        data, self._builder = memoryview(self._builder.serialize()), TraceProtoBuilder()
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
            raise CaptureError(f"cannot write {self._path}: {error.strerror}") from error


def _layer_events(plan: Plan) -> list[Any]:
    def facts(row: Workload) -> Mapping[str, str | int | None]:
        return {"op": row.layer.op, "backend": row.backend, "flops": row.flops, "bytes": row.bytes}

    return [_beginning(row.layer.name, "layer", facts(row)) for row in plan.workloads]


def _beginning(name: str, category: str, facts: Mapping[str, str | int | None]) -> Any:
    event = TrackEvent(
        type=TrackEvent.TYPE_SLICE_BEGIN, name=exportable(name), categories=[category]
    )
    for key, value in facts.items():
        if isinstance(value, str):
            event.debug_annotations.add(name=key, string_value=exportable(value))
        elif value is not None and value < 2**63:
            event.debug_annotations.add(name=key, int_value=value)
    return event
