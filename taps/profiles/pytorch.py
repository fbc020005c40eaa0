"""Reads the Chrome trace that `torch.profiler` exports.

A trace does not say what an inference is. The first of these that fits is taken: the profiler's
steps, outermost `record_function` ranges or modules, a sequence of operators that repeats, or else
the whole trace.
"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...errors import CaptureError
from ...pipe.model import ClockAnchor
from ...pipe.wire.values import int64, natural
from ..recording.rows import Row, Shapes, Timing
from .json_text import JsonText
from .runs import DEFAULT_NETWORK, Profile, Run, nanoseconds

MAX_EVENTS = 2_000_000
"""Operators, modules and ranges. Python's other calls do not count."""
MAX_DEPTH = 200

STEP, RANGE, MODULE, OPERATOR = range(4)
_MODULE_PREFIX = "nn.Module: "
_ON_DEVICE = frozenset(("kernel", "gpu_memcpy", "gpu_memset"))


@dataclass(slots=True)
class _Span:
    kind: int
    name: str
    start_ns: int
    end_ns: int
    shapes: Shapes = ()
    external_id: int | None = None
    children: list["_Span"] = field(default_factory=list)
    kernels: list[tuple[int, int, int]] = field(default_factory=list)
    """The start, end and device of each kernel that it launched."""


def read_runs(text: JsonText, profile: Profile) -> Iterator[Run]:
    threads = _read_spans(text, profile)
    kind = _kind_of_inference([span for roots in threads.values() for span in roots])
    runs: list[Run] = []
    for thread, roots in threads.items():
        if kind == OPERATOR:
            runs += _runs_of_operators(roots, thread)
        else:
            runs += (_run_of(span, thread) for span in roots if span.kind == kind)
    runs.sort(key=lambda run: run.start_ns)
    if text.cut_short and len(runs) > 1:  # the last may lack rows
        profile.incomplete = 1
        runs.pop()
    input_rows = _first_rows_that_vary(runs)
    yield from (replace(run, input_row=input_rows.get(run.network)) for run in runs)


def _first_rows_that_vary(runs: list[Run]) -> dict[str, str]:
    """Each network's first row whose input shapes change. Earlier rows often read only buffers."""
    seen: dict[tuple[str, str], set[Shapes]] = defaultdict(set)
    for run in runs:
        first_calls: dict[str, Shapes] = {}
        for timing in run.timings:
            first_calls.setdefault(timing.row.name, timing.input_shapes)
        for name, shapes in first_calls.items():
            seen[run.network, name].add(shapes)
    return {network: name for (network, name), shapes in reversed(seen.items()) if len(shapes) > 1}


def _kind_of_inference(roots: list[_Span]) -> int:
    """Steps if there are any; else the kind of outermost span that holds the most operators.

    PyTorch has ranges of its own, around a data loader or an optimiser, which hold few.
    """
    held: Counter[int] = Counter()
    for span in roots:
        held[span.kind] += _count_operators(span)
    return STEP if STEP in held else max(sorted(held), key=held.__getitem__, default=OPERATOR)


def _count_operators(span: _Span) -> int:
    return 1 if span.kind == OPERATOR else sum(map(_count_operators, span.children))


def _read_spans(text: JsonText, profile: Profile) -> dict[int, list[_Span]]:
    """The outermost spans of each thread."""
    header: dict[str, Any] = {}
    threads: dict[int, list[_Span]] = defaultdict(list)
    kernels: dict[int | None, list[tuple[int, int, int]]] = defaultdict(list)
    count = 0
    for event in text.events(header):
        category, args = str(event.get("cat")).lower(), event.get("args") or {}
        kind = _kind(category, str(event.get("name"))) if event.get("ph") == "X" else None
        if kind is None and category not in _ON_DEVICE:
            continue
        if (count := count + 1) > MAX_EVENTS:
            raise CaptureError(f"it has over {MAX_EVENTS:,} events; profile fewer steps")
        start_ns = nanoseconds(event["ts"])
        end_ns, external_id = start_ns + nanoseconds(event["dur"]), args.get("External id")
        if kind is not None:
            name, shapes = sys.intern(event["name"].removeprefix(_MODULE_PREFIX)), _shapes(args)
            span = _Span(kind, name, start_ns, end_ns, shapes, external_id)
            threads[int(event["tid"])].append(span)
            profile.pid = natural(int(event["pid"]))
        elif external_id:
            kernels[external_id].append((start_ns, end_ns, natural(args.get("device", 0))))
    profile.host = str(header.get("host_name", ""))
    if "baseTimeNanoseconds" in header:
        profile.anchor = ClockAnchor(0, nanoseconds(header["baseTimeNanoseconds"] // 1000))
    return {thread: _nest(spans, kernels) for thread, spans in threads.items()}


def _kind(category: str, name: str) -> int | None:
    if category in ("user_annotation", "cpu_op", "operator"):
        if name.startswith("ProfilerStep#"):
            return STEP
        return RANGE if category == "user_annotation" else OPERATOR
    return MODULE if category == "python_function" and name.startswith(_MODULE_PREFIX) else None


def _shapes(args: dict[str, Any]) -> Shapes:
    """The shapes of an operator's tensors. Its other arguments are listed as empty."""
    listed = (x if x and isinstance(x[0], list) else [x] for x in args.get("Input Dims", ()))
    return tuple(tuple(max(int64(n), -1) for n in shape) for x in listed for shape in x if shape)


def _nest(spans: list[_Span], kernels: dict[int | None, list[tuple[int, int, int]]]) -> list[_Span]:
    """Put each span inside the one around it. An operator takes over all that it calls."""
    roots: list[_Span] = []
    around: list[_Span] = []
    for span in sorted(spans, key=lambda span: (span.start_ns, -span.end_ns, span.kind)):
        while around and around[-1].end_ns <= span.start_ns:
            around.pop()
        if not (around and (around[-1].kind == OPERATOR or len(around) >= MAX_DEPTH)):
            (around[-1].children if around else roots).append(span)
            around.append(span)
        if around[-1].kind == OPERATOR:
            around[-1].kernels += kernels.pop(span.external_id, ())
    return roots


def _run_of(span: _Span, thread: int) -> Run:
    name = DEFAULT_NETWORK if span.kind == STEP else span.name
    return _run(span.start_ns, span.end_ns, _timings(span.children, None), thread, name)


def _runs_of_operators(operators: list[_Span], thread: int) -> Iterator[Run]:
    period = _period([span.name for span in operators])
    repeats = 2 * period <= len(operators)
    step = period if repeats else len(operators)
    for first in range(0, len(operators) - step + 1, step):
        spans = operators[first : first + step]
        timings = _timings(spans, None, numbered=repeats)
        yield _run(spans[0].start_ns, spans[-1].end_ns, timings, thread, DEFAULT_NETWORK)


def _period(names: Sequence[str]) -> int:
    """The length of the shortest sequence that, repeated, starts with `names`."""
    borders, length = [0] * len(names), 0
    for index in range(1, len(names)):
        while length and names[index] != names[length]:
            length = borders[length - 1]
        borders[index] = length = length + (names[index] == names[length])
    return len(names) - length


def _run(start_ns: int, end_ns: int, timings: Iterator[Timing], thread: int, name: str) -> Run:
    """A run that lasts until its last kernel has finished."""
    listed = list(timings)
    kernel_ends = (x.start_ns + x.own_ns for x in listed if x.row.device)
    return Run(start_ns, max(end_ns, max(kernel_ends, default=0)), listed, thread, name)


def _timings(spans: list[_Span], parent: Row | None, numbered: bool = True) -> Iterator[Timing]:
    """The rows of these siblings. Unless `numbered`, the calls of one operator share a row."""
    seen: Counter[str] = Counter()
    module = parent.module if parent else None
    for span in spans:
        name = span.name.removeprefix("aten::")
        if span.kind != OPERATOR:
            is_module = span.kind == MODULE
            path = f"{module}.{name}" if module else name
            op = re.sub(r"_\d+$", "", name) if is_module else None
            row = Row(name, op, "CPU", path if is_module else module)
            inside_ns = sum(child.end_ns - child.start_ns for child in span.children)
            yield Timing(row, span.start_ns, span.end_ns - span.start_ns - inside_ns, parent)
            yield from _timings(span.children, row)
            continue
        own_name = f"{name}_{seen[name]}" if numbered and seen[name] else name
        seen[name] += 1
        full_name = f"{parent.name}/{own_name}" if parent else own_name
        if span.kernels:
            start_ns, _, device = min(span.kernels)
            row = Row(full_name, name, "CUDA", module, device=f"cuda:{device}")
            own_ns = sum(end - start for start, end, _ in span.kernels)
        else:
            row = Row(full_name, name, "CPU", module)
            start_ns, own_ns = span.start_ns, span.end_ns - span.start_ns
        yield Timing(row, start_ns, own_ns, parent, span.shapes)
