"""Who is making an inference: the thread, and its current OpenTelemetry span."""

import struct
import sys
import threading
from typing import Any

TRACING = "opentelemetry.trace"
NO_SPAN = bytes(32)
"""A span as a record holds it: the trace flags, the trace id and the span id."""

_pack_span = struct.Struct("=B7x16s8s").pack
_latest: list[tuple[object, bytes]] = [(None, NO_SPAN)]


class _ReadOnFirstUse:
    """Not at import: a process may fork after that, before it has a service with a fork hook."""

    def __get__(self, thread: "_ThisThread", _: type) -> int:
        refresh_thread_id()
        return int(thread.id)


class _ThisThread(threading.local):
    """Caches the kernel's id of each thread, which would cost every inference a system call."""

    id: Any = _ReadOnFirstUse()


this_thread = _ThisThread()


def refresh_thread_id() -> None:
    """Read the thread's id again. The thread that survives a fork has a new one."""
    this_thread.id = threading.get_native_id()


def uses_tracing() -> bool:
    """Whether the application has imported OpenTelemetry's tracing. We never do it for them."""
    return TRACING in sys.modules


def current_span() -> bytes:
    """The ids of the caller's current span, in the form of NO_SPAN."""
    try:
        context = sys.modules["opentelemetry.context"].get_current()
        known, packed = _latest[0]
        if context is not known:  # contexts are immutable
            span = sys.modules[TRACING].get_current_span(context).get_span_context()
            packed = _pack_span(
                span.trace_flags, span.trace_id.to_bytes(16), span.span_id.to_bytes(8)
            )
            _latest[0] = context, packed
    except Exception:  # half imported, or a span of the application's own making
        return NO_SPAN
    return packed
