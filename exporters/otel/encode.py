"""Encodes inferences as OTLP requests in bulk.

Two spans of one layer differ only in their ids, times and flags, and protobuf gives all of those a
fixed width. So a plan's layer spans are serialised once, and each inference is a copy of those
bytes with these fields written over by numpy. Nothing is done in Python for each layer.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from opentelemetry.proto.common.v1.common_pb2 import (
    AnyValue,
    ArrayValue,
    InstrumentationScope,
    KeyValue,
)
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import (
    ResourceSpans,
    ScopeSpans,
    Span,
    SpanFlags,
    Status,
)

from ... import __version__
from ...pipe.model import Inferences, Plan, Process
from ...pipe.trace_ids import Bytes, span_ids, trace_ids
from ..names import exportable
from . import attributes
from .sampling import REASONS, SampledInferences
from .sender import MAX_REQUEST_BYTES, EncodedRequest

_SAMPLED = 1
_NOT_REMOTE = SpanFlags.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
"""Known of a root and of a layer. Whether a caller's span was remote is not recorded."""
_SPANS = ScopeSpans.SPANS_FIELD_NUMBER
_SCOPE = ScopeSpans(scope=InstrumentationScope(name="layertap", version=__version__))

# The fields that vary, as protobuf lays them out: each after its tag, and an id after its length.
_HEAD = np.dtype(
    {
        "names": ["trace_id", "span_id", "parent_id", "start", "end", "flags"],
        "formats": ["16u1", "8u1", "8u1", "<u8", "<u8", "<u4"],
        "offsets": [2, 20, 30, 39, 48, 58],
    }
)
_BLANK_HEAD = Span(
    trace_id=bytes(16),
    span_id=bytes(8),
    parent_span_id=bytes(8),
    start_time_unix_nano=1,
    end_time_unix_nano=1,
    flags=1,
).SerializeToString()


@dataclass(frozen=True, slots=True)
class Ids:
    """The trace ids, inference span ids and layer span ids of the sampled inferences."""

    trace: Bytes
    span: Bytes
    layers: Bytes


class Encoder:
    """Encodes the inferences of one plan in one process as OTLP spans."""

    def __init__(self, process: Process, plan: Plan, resource: Mapping[str, object]) -> None:
        self._process, self._plan = process, plan
        described = Resource(attributes=_key_values(resource))
        self._resource = ResourceSpans(resource=described).SerializeToString()
        self._shared = _constant_part(attributes.inference_name(plan), attributes.of_plan(plan))

    @cached_property
    def _template(self) -> tuple[Bytes, NDArray[np.int64], NDArray[np.int64]]:
        """The serialised layer spans, their boundaries, and the offsets of the bytes that vary."""
        spans, heads, size = [], [], 0
        for row in self._plan.workloads:
            name = exportable(row.layer.name)
            body = _BLANK_HEAD + _constant_part(name, attributes.of_layer(self._plan, row))
            spans.append(_field(_SPANS, body))
            size += len(spans[-1])
            heads.append(size - len(body))
        ends = np.cumsum([0, *map(len, spans)])
        places = np.array(heads, np.int64)[:, None] + np.arange(_HEAD.itemsize)
        return np.frombuffer(b"".join(spans), np.uint8), ends, places.ravel()

    @property
    def span_bytes(self) -> float:
        """The approximate size of one encoded span."""
        return (len(self._template[0]) + len(self._shared) + 250) / (len(self._plan.workloads) + 1)

    def ids(self, runs: Inferences, sampled: SampledInferences) -> Ids:
        spans = span_ids(self._process, runs, sampled.indices)
        return Ids(trace_ids(self._process, runs, sampled.indices), spans[:, 0], spans[:, 1:])

    def encode(
        self, runs: Inferences, sampled: SampledInferences, ids: Ids, offset_ns: int, max_spans: int
    ) -> Iterator[EncodedRequest]:
        """Yield export requests of at most `max_spans` spans and `MAX_REQUEST_BYTES`.

        An inference is split between requests only if it is too large for one.
        """
        pieces: list[bytes] = []
        count = size = 0
        layers = self._layer_spans(runs, sampled, ids, offset_ns)
        timed = runs.layer_ns[sampled.indices] >= 0
        whole = np.asarray(timed.all(axis=1)).tolist()
        template, ends, _ = self._template
        room = MAX_REQUEST_BYTES - len(self._resource) - 100
        for i in range(len(sampled)):
            own = self._inference_span(runs, sampled, ids, i, offset_ns)
            if whole[i] and len(ends) <= max_spans and len(own) + len(template) <= room:
                parts = [(own + layers[i].tobytes(), len(ends))]
            else:
                rows = np.flatnonzero(timed[i])
                parts = [(own, 1), *((layers[i, ends[r] : ends[r + 1]].tobytes(), 1) for r in rows)]
            for piece, spans in parts:
                if pieces and (count + spans > max_spans or size + len(piece) > room):
                    yield self._request(pieces, count)
                    pieces, count, size = [], 0, 0
                pieces.append(piece)
                count, size = count + spans, size + len(piece)
        if pieces:
            yield self._request(pieces, count)

    def _layer_spans(
        self, runs: Inferences, sampled: SampledInferences, ids: Ids, offset_ns: int
    ) -> Bytes:
        """The encoded layer spans, with a row of bytes for each sampled inference."""
        template, _, places = self._template
        count, layers = len(sampled), len(self._plan.workloads)
        raw = np.tile(np.frombuffer(_BLANK_HEAD, np.uint8), (count, layers))
        heads = raw.view(_HEAD)
        heads["trace_id"], heads["parent_id"] = ids.trace[:, None], ids.span[:, None]
        heads["span_id"] = ids.layers
        heads["start"] = start_ns = runs.layer_start_ns[sampled.indices] + offset_ns
        heads["end"] = start_ns + runs.layer_ns[sampled.indices]
        heads["flags"] = runs.trace_flags[sampled.indices, None] | np.uint32(_SAMPLED | _NOT_REMOTE)
        spans = np.tile(template, (count, 1))
        spans[:, places] = raw
        return spans

    def _inference_span(
        self, runs: Inferences, sampled: SampledInferences, ids: Ids, i: int, offset_ns: int
    ) -> bytes:
        index = int(sampled.indices[i])
        start_ns = max(int(runs.start_ns[index]) + offset_ns, 0)
        parent = runs.parent_span_id[index].tobytes()
        span = Span(
            trace_id=ids.trace[i].tobytes(),
            span_id=ids.span[i].tobytes(),
            parent_span_id=parent if any(parent) else b"",
            start_time_unix_nano=start_ns,
            end_time_unix_nano=max(int(runs.end_ns[index]) + offset_ns, start_ns),
            flags=int(runs.trace_flags[index]) | _SAMPLED | (0 if any(parent) else _NOT_REMOTE),
            attributes=_key_values(
                attributes.of_inference(runs, index, REASONS[sampled.reasons[i]])
            ),
        )
        if index in runs.errors:
            span.status.code = Status.STATUS_CODE_ERROR
        return _field(_SPANS, self._shared + span.SerializeToString())

    def _request(self, spans: list[bytes], count: int) -> EncodedRequest:
        scope_spans = _SCOPE.SerializeToString() + b"".join(spans)
        body = self._resource + _field(ResourceSpans.SCOPE_SPANS_FIELD_NUMBER, scope_spans)
        return EncodedRequest(_field(1, body), count)


def _constant_part(name: str, facts: Mapping[str, object]) -> bytes:
    """Serialise the fields of a span that are the same in every inference."""
    span = Span(name=name, kind=Span.SPAN_KIND_INTERNAL, attributes=_key_values(facts))
    return span.SerializeToString()


def _field(number: int, body: bytes) -> bytes:
    """Encode a serialised message as the field `number` of an enclosing message."""
    head, length = bytearray([number << 3 | 2]), len(body)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length]) + body


def _key_values(facts: Mapping[str, object]) -> list[KeyValue]:
    return [KeyValue(key=key, value=_any_value(value)) for key, value in facts.items()]


def _any_value(value: object) -> AnyValue:
    if isinstance(value, tuple):
        return AnyValue(array_value=ArrayValue(values=map(_any_value, value)))
    if isinstance(value, int):
        return AnyValue(int_value=value)
    return AnyValue(string_value=exportable(str(value)))
