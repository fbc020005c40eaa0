"""The sink that streams every inference and counter reading into a Perfetto trace."""

import contextlib
import io
import itertools
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent
from perfetto.trace_builder.proto_builder import TraceProtoBuilder

from ...errors import CaptureError
from ...pipe.fork import restart_after_fork
from ...pipe.model import Batch
from ..timeline import INFERENCE
from .packet_template import Template, templates_of
from .slices import Slices, annotate, begin_event
from .tracks import ProcessTracks, Tracks

PACKETS_PER_WRITE = 16_384
BULK_PAYS_FROM = 8
"""How many like inferences of one plan a batch needs for a template to be worth making."""


@dataclass(slots=True)
class _Begun:
    """A slice that has not ended yet, and from when it has room for another inside it."""

    track: int
    device: str | None
    free_ns: int
    end_ns: int


class PerfettoExporter:
    """A sink that writes the file `path`. A forked child writes `NAME.PID.SUFFIX` beside it."""

    symbolic_plans = True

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
        instance = batch.process.instance or batch.process.runtime_id
        if instance not in self._processes:
            if not (batch.inferences or batch.counters or batch.dropped):
                return
            # One offset for good: a renewed anchor would move slices onto each other.
            offset_ns = batch.anchor.offset_ns if batch.anchor else 0
            self._processes[instance] = self._tracks.process(batch.process, offset_ns)
        process, owner = self._processes[instance], batch.process.runtime_id

        blocks = list(map(Slices, batch.inferences))
        order = [
            (start_ns, index, slices)
            for slices in blocks
            for index, start_ns in enumerate(slices.runs.start_ns.tolist())
        ]
        order.sort(key=lambda entry: entry[0])
        templates = {slices: templates_of(slices, BULK_PAYS_FROM) for slices in blocks}
        at_once = PACKETS_PER_WRITE // max((x.first_argument for x in blocks), default=1) + 1
        for first in range(0, len(order), at_once):
            self._add_inferences(process, order[first : first + at_once], templates)
            self._flush()
        for sample in batch.counters:
            track = self._tracks.counter(process, owner, sample.counter)
            event = self._event(process, track, sample.time_ns)
            event.type = TrackEvent.TYPE_COUNTER
            event.double_counter_value = sample.value * sample.counter.multiplier
        if batch.anchor and (dropped := sum(batch.dropped.values())):
            track = self._tracks.counter(process, owner, "dropped inferences")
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
        order: list[tuple[int, int, Slices]],
        templates: Mapping[Slices, Mapping[int, Template]],
    ) -> None:
        """Encode inferences, from a template where one fits and else one by one.

        Packets keep their order, which settles a tie between one slice's end and another's start.
        """
        by_template: dict[tuple[Template, int], dict[int, int]] = defaultdict(dict)
        for start_ns, index, slices in order:
            if (template := templates[slices].get(index)) is None:
                self._add_inference(process, slices, index)
                continue
            thread, end_ns = slices.runs.thread_id.item(index), slices.runs.end_ns.item(index)
            track = self._tracks.lane(process, thread, start_ns, max(end_ns, start_ns))
            self._serialise_pending()
            by_template[template, track][len(self._pieces)] = index
            self._pieces.append(b"")
        for (template, track), indices in by_template.items():
            encoded = template.fill(list(indices.values()), track, process.offset_ns)
            for place, piece in zip(indices, encoded, strict=True):
                self._pieces[place] = piece

    def _add_inference(self, process: ProcessTracks, slices: Slices, index: int) -> None:
        """Encode one inference. Rows that overlap or ran on a device get separate tracks."""
        runs, numbers = slices.runs, slices.numbers[index].tolist()
        thread, start_ns = int(runs.thread_id[index]), int(runs.start_ns[index])
        end_ns = max(int(runs.end_ns[index]), start_ns)
        wait_ns = max(int(runs.wait_ns[index]), 0)
        track = self._tracks.lane(process, thread, start_ns - wait_ns, end_ns)
        if wait_ns:
            self._event(process, track, start_ns - wait_ns).MergeFrom(
                begin_event("wait", "wait", {})
            )
            self._event(process, track, start_ns).type = TrackEvent.TYPE_SLICE_END

        whole, trace_id = self._event(process, track, start_ns), runs.trace_id[index].tobytes()
        slices.begin(whole, INFERENCE, numbers)
        texts = {
            "error": runs.errors.get(index),
            "trace_id": trace_id.hex() if any(trace_id) else None,
        }
        annotate(whole, texts)

        begun, linked = [_Begun(track, None, start_ns, end_ns)], False
        for slot, begins in itertools.islice(slices.events(index), 1, None):
            if not begins:
                ended = begun.pop()
                self._event(process, ended.track, ended.end_ns).type = TrackEvent.TYPE_SLICE_END
                continue
            around, device = begun[-1], slices.devices[slot]
            from_ns, to_ns = numbers[slot], numbers[slices.time_column(slot, False)]
            if device == around.device and around.free_ns <= from_ns and to_ns <= around.end_ns:
                track, around.free_ns = around.track, to_ns
            else:
                track = self._tracks.lane(process, device or thread, from_ns, to_ns)
            slices.begin(event := self._event(process, track, from_ns), slot, numbers)
            begun.append(_Begun(track, device, from_ns, to_ns))
            if device and not linked and from_ns >= start_ns:  # an arrow to the device
                self._flows, linked = self._flows + 1, True
                whole.flow_ids.append(self._flows)
                event.terminating_flow_ids.append(self._flows)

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
