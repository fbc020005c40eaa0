"""Encodes inferences as OTLP requests in bulk.

Two spans of one layer differ only in their ids, times and flags, and protobuf gives all of those a
fixed width. So a plan's layer spans are serialised once, and each inference is a copy of those
bytes with these fields written over by numpy. Only new sizes or counts of calls cost any Python
for each layer, which joins a few serialised pieces anew.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

import numpy as np
from opentelemetry.proto.common.v1.common_pb2 import (
    AnyValue,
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
from ...pipe.model import Column, Inferences, Plan, Process
from ...pipe.model.facts import OVERHEAD
from ...pipe.trace_ids import Bytes, span_ids, trace_ids
from ..timeline import RowTree, Timeline
from . import attributes
from .sender import MAX_REQUEST_BYTES, EncodedRequest
from .values import key_values

_SAMPLED = 1
_NOT_REMOTE = SpanFlags.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
"""Known of a root and of a layer. Whether a caller's span was remote is not recorded."""
_SPANS = ScopeSpans.SPANS_FIELD_NUMBER
_INFERENCE_BYTES = 750
"""About the size of an inference's own span, with the usual facts."""
_SCOPE = ScopeSpans(scope=InstrumentationScope(name="layertap", version=__version__))

# The fields that vary, as protobuf lays them out: each after its tag, and an id after its length.
_HEAD = np.dtype(
    {
        "names": ["trace_id", "span_id", "parent_id", "start", "end", "flags"],
        "formats": ["16u1", "<u8", "<u8", "<u8", "<u8", "<u4"],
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


_Template = tuple[Bytes, Column, Column]
"""Serialised layer spans, their boundaries, and the offsets of the bytes that vary."""


class Encoder:
    """Encodes the inferences of one plan in one process as OTLP spans."""

    def __init__(self, process: Process, plan: Plan, resource: Mapping[str, object]) -> None:
        self.process, self.tree = process, RowTree(plan)
        described = Resource(attributes=key_values(resource))
        self._resource = ResourceSpans(resource=described).SerializeToString()
        self._shared = _constant_part(attributes.inference_name(plan), {})
        self._parts = {
            name: _constant_part(name, attributes.of_part(plan, name)) for name in OVERHEAD
        }
        self._layers = layers = attributes.LayerAttributes(plan)
        self._bodies = [
            _BLANK_HEAD + _constant_part(name, constant)
            for name, constant in zip(layers.names, layers.constant, strict=True)
        ]
        template = self._make_template({}, [1] * len(self._bodies))
        self._latest: tuple[object, _Template] = ({}, None), template
        self.span_bytes = (len(template[0]) + _INFERENCE_BYTES) / (len(plan.workloads) + 1)
        """The approximate size of one encoded span."""

    def encode(
        self, runs: Inferences, reasons: Iterable[str], offset_ns: int, max_spans: int
    ) -> Iterator[EncodedRequest]:
        """Yield export requests of at most `max_spans` spans and `MAX_REQUEST_BYTES`.

        An inference is split between requests only if it is too large for one.
        """
        pieces: list[bytes] = []
        count = size = 0
        room = MAX_REQUEST_BYTES - len(self._resource) - 100
        for piece, spans in self._pieces(runs, reasons, offset_ns, max_spans, room):
            if pieces and (count + spans > max_spans or size + len(piece) > room):
                yield self._request(pieces, count)
                pieces, count, size = [], 0, 0
            pieces.append(piece)
            count, size = count + spans, size + len(piece)
        if pieces:
            yield self._request(pieces, count)

    def _pieces(
        self, runs: Inferences, reasons: Iterable[str], offset_ns: int, max_spans: int, room: int
    ) -> Iterator[tuple[bytes, int]]:
        """Each inference's spans with their count: together if they fit, or else one by one."""
        timeline, rows = Timeline.of(self.tree, runs), len(self._bodies)
        traces = trace_ids(self.process, runs)
        ids = span_ids(self.process, runs, [part.number for part in timeline.parts])
        heads = _heads(runs, timeline, traces, ids, offset_ns)
        counts = (1 + timeline.shown.sum(axis=1)).tolist()
        for i, described in enumerate(attributes.of_inferences(runs, reasons)):
            shown = timeline.shown[i]
            spans = [self._inference_span(runs, i, traces[i], ids[i, 0], described, offset_ns)]
            for slot, part in enumerate(timeline.parts, rows):
                if shown[slot]:
                    spans.append(_field(_SPANS, heads[i, slot].tobytes() + self._parts[part.name]))
            if len(spans) == counts[i]:
                layers, ends = np.zeros(0, np.uint8), np.zeros(rows + 1, np.int64)
            else:
                template, ends, places = self._template(runs, i)
                layers = template.copy()
                layers[places] = heads[i, :rows].ravel()
            kept = (
                layers
                if len(spans) + rows == counts[i]
                else layers[shown[:rows].repeat(np.diff(ends))]
            )
            if counts[i] <= max_spans and sum(map(len, spans)) + len(kept) <= room:
                yield b"".join([*spans, kept.tobytes()]), counts[i]
            else:
                spans += (
                    layers[ends[r] : ends[r + 1]].tobytes() for r in np.flatnonzero(shown[:rows])
                )
                yield from ((span, 1) for span in spans)

    def _template(self, runs: Inferences, index: int) -> _Template:
        """The template for an inference's sizes and counts of calls. The latest is kept."""
        calls = None if runs.layer_calls is None else runs.layer_calls[index].tolist()
        if (key := (sizes := runs.sizes(index), calls)) != self._latest[0]:
            self._latest = key, self._make_template(sizes, calls or [1] * len(self._bodies))
        return self._latest[1]

    def _make_template(self, sizes: Mapping[str, int], calls: list[int]) -> _Template:
        sized = list(map(_encoded_attributes, self._layers.at(sizes)))
        repeats = {count: _encoded_attributes(attributes.of_calls(count)) for count in set(calls)}
        rows = zip(self._bodies, self._layers.sized, calls, strict=True)
        bodies = [
            b"".join((body, sized[shapes], sized[flops], sized[size], repeats[count]))
            for body, (shapes, flops, size), count in rows
        ]
        spans = [_field_head(_SPANS, len(body)) + body for body in bodies]
        ends = np.cumsum([0, *map(len, spans)])
        heads = ends[1:] - np.array(list(map(len, bodies)), np.int64)
        places = heads[:, None] + np.arange(_HEAD.itemsize)
        return np.frombuffer(b"".join(spans), np.uint8), ends, places.ravel()

    def _inference_span(
        self,
        runs: Inferences,
        index: int,
        trace_id: Bytes,
        span_id: Bytes,
        described: attributes.Attributes,
        offset_ns: int,
    ) -> bytes:
        start_ns = max(int(runs.start_ns[index]) + offset_ns, 0)
        parent = runs.parent_span_id[index].tobytes()
        span = Span(
            trace_id=trace_id.tobytes(),
            span_id=span_id.tobytes(),
            parent_span_id=parent if any(parent) else b"",
            start_time_unix_nano=start_ns,
            end_time_unix_nano=max(int(runs.end_ns[index]) + offset_ns, start_ns),
            flags=int(runs.trace_flags[index]) | _SAMPLED | (0 if any(parent) else _NOT_REMOTE),
        )
        if index in runs.errors:
            span.status.code = Status.STATUS_CODE_ERROR
        span.attributes.extend(key_values(described))  # measurements, which no cache would help
        return _field(_SPANS, self._shared + span.SerializeToString())

    def _request(self, spans: list[bytes], count: int) -> EncodedRequest:
        scope_spans = _SCOPE.SerializeToString() + b"".join(spans)
        body = self._resource + _field(ResourceSpans.SCOPE_SPANS_FIELD_NUMBER, scope_spans)
        return EncodedRequest(_field(1, body), count)


def _constant_part(name: str, facts: Mapping[str, object]) -> bytes:
    """Serialise the fields of a span that are the same in every inference."""
    span = Span(name=name, kind=Span.SPAN_KIND_INTERNAL, attributes=key_values(facts))
    return span.SerializeToString()


def _heads(
    runs: Inferences, timeline: Timeline, traces: Bytes, ids: Bytes, offset_ns: int
) -> Bytes:
    """[inferences, slots, bytes]: the fields that vary, of every span inside an inference."""
    raw = np.tile(np.frombuffer(_BLANK_HEAD, np.uint8), (*timeline.shown.shape, 1))
    heads, words = raw.view(_HEAD)[..., 0], ids.view("<u8")[..., 0]
    heads["trace_id"], heads["span_id"] = traces[:, None], words[:, 1:]
    heads["parent_id"] = np.take_along_axis(words, timeline.parents + 1, axis=1)
    heads["start"], heads["end"] = timeline.start_ns + offset_ns, timeline.end_ns + offset_ns
    heads["flags"] = runs.trace_flags[:, None] | np.uint32(_SAMPLED | _NOT_REMOTE)
    return raw


def _encoded_attributes(described: attributes.Attributes) -> bytes:
    """Serialise attributes as fields of a span."""
    return b"".join(itertools.starmap(_encoded_attribute, described.items()))


@lru_cache(maxsize=4096)
def _encoded_attribute(key: str, value: object) -> bytes:
    """Serialise one attribute. Most come again and again: names, shapes, costs and zeros."""
    if not isinstance(value, int):
        return Span(attributes=key_values({key: value})).SerializeToString()
    number = _field(KeyValue.VALUE_FIELD_NUMBER, AnyValue(int_value=value).SerializeToString())
    pair = _field(KeyValue.KEY_FIELD_NUMBER, key.encode()) + number
    return _field(Span.ATTRIBUTES_FIELD_NUMBER, pair)


def _field(number: int, body: bytes) -> bytes:
    """Encode a serialised message as the field `number` of an enclosing message."""
    return _field_head(number, len(body)) + body


@lru_cache(maxsize=4096)
def _field_head(number: int, length: int) -> bytes:
    head = bytearray([number << 3 | 2])
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length])
