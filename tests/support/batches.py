"""Builds the plans and batches that a sink would get from a real process."""

import itertools
from dataclasses import replace

import numpy as np

from layertap.pipe.model import (
    NOT_MEASURED,
    Batch,
    ClockAnchor,
    Fact,
    Formulas,
    Inferences,
    Layer,
    Network,
    Plan,
    Polynomial,
    Process,
    Workload,
)
from layertap.pipe.model.facts import INPUTS, PLANNING, RESUME, size_fact
from layertap.pipe.model.structure import with_formulas

ANCHOR = ClockAnchor(stamp_ns=0, unix_ns=1_800_000_000 * 10**9)
_guids = itertools.count(1)


def process(pid=100, name="worker"):
    return Process(f"runtime-{pid}", pid, name, host="host", software="layertap")


def plan(layers=("conv", "relu", "gemm"), network="net", *, shape=(1, 8), rows=None, **facts):
    """A chain. `network` is a name or a Network; `rows` maps layer names to Workload fields."""
    if isinstance(network, str):
        chain = []
        for name in layers:
            fed_by = tuple(layer.guid for layer in chain[-1:])
            chain.append(Layer(next(_guids), name, "Conv", (name,), fed_by))
        network = Network(next(_guids), network, tuple(chain), "hash", load_ns=5_000_000)
    usual = {
        "backend": "CpuAcc",
        "flops": 1000,
        "bytes": 100,
        "input_shapes": (shape,),
        "output_shapes": (shape,),
    }
    workloads = tuple(
        Workload(next(_guids), layer, **usual | (rows or {}).get(layer.name, {}))
        for layer in network.layers
    )
    return Plan(next(_guids), network, workloads, (("input", shape),), **facts)


def symbolic_plan(layers=("conv", "relu", "gemm"), network="net"):
    """A chain over the symbol `n`. Row i, from 1, costs 1000 * i * n FLOPs and 32 * n + 4 bytes.

    Give its inferences `facts={size_fact("n"): ...}`.
    """
    fixed, n = plan(layers, network), Polynomial.symbol("n")
    rows = tuple(
        with_formulas(row, Formulas(((n, 8),), ((n, 8),), 1000 * i * n, 32 * n + 4))
        for i, row in enumerate(fixed.workloads, 1)
    )
    shapes = {"input_shapes": (("input", (-1, 8)),), "input_formulas": (("input", (n, 8)),)}
    return replace(fixed, workloads=rows, symbols=("n",), **shapes)


def nested_plan():
    """A symbolic plan whose row `loop` holds `a` and `b`, and is followed by `out`."""
    flat = symbolic_plan(("loop", "a", "b", "out"))
    loop, a, b, out = flat.workloads
    return replace(flat, workloads=(loop, *(replace(x, parent=loop.guid) for x in (a, b)), out))


def tree_plan(parents, network="net"):
    """`parents` maps each layer's name to that of an earlier one, or None. Modules are `m.NAME`."""
    flat, rows = plan(list(parents), network), {}
    for row in flat.workloads:
        name = row.layer.name
        parent = parents[name] and rows[parents[name]].guid
        rows[name] = replace(row, layer=replace(row.layer, module=f"m.{name}"), parent=parent)
    return replace(flat, workloads=tuple(rows.values()))


def looping(count=1):
    """Runs of a Loop whose body ran 3 times, a branch that was not taken, and a last layer."""
    parents = {"loop": None, "a": "loop", "b": "loop", "skipped": None, "last": None}
    runs = inferences(
        tree_plan(parents, "looping"), [10, 300, 60, 0, 5], count, calls=[1, 3, 3, 0, 1]
    )
    runs.layer_start_ns[:, 2] = runs.layer_start_ns[:, 1] + 100  # after the first call of a
    return runs


def whole_calls(count=1):
    """Calls of two stages, x and y: inputs 30, planning 50, resume 20 and 60, and other 40."""
    parts = {INPUTS: 30, PLANNING: 50, RESUME: 80}
    runs = inferences(plan(["x", "y"], "whole"), 100, count, facts=parts)
    runs.start_ns[:] -= 100
    runs.layer_start_ns[:, 1] += 25
    runs.end_ns[:] += 100
    return runs


def inferences(plan, layer_ns, count=1, *, first=0, start_ns=10**9, gap_ns=1000, **columns):
    """Back-to-back runs. `layer_ns` is a matrix, or one number or row repeated `count` times.

    Keywords: `errors` {index: class name}; `untimed` [indices]; `parents` {index: (trace id,
    span id, flags)}; `facts` {Fact: value}; `calls`, like `layer_ns`;
    and `thread_id`, `wait_ns` or `cpu_ns`, each a number or a column.
    """
    count = len(layer_ns) if np.ndim(layer_ns) == 2 else count
    layer_ns = np.broadcast_to(layer_ns, (count, len(plan.workloads))).astype(np.int64, order="C")
    duration_ns = layer_ns.sum(axis=1)
    starts_ns = start_ns + np.cumsum(duration_ns + gap_ns) - duration_ns - gap_ns
    layer_start_ns = starts_ns[:, None] + np.cumsum(layer_ns, axis=1) - layer_ns
    errors = columns.pop("errors", {})
    blank = [*errors, *columns.pop("untimed", ())]
    layer_ns[blank] = layer_start_ns[blank] = NOT_MEASURED
    trace_id, span_id = np.zeros((count, 16), np.uint8), np.zeros((count, 8), np.uint8)
    flags = np.zeros(count, np.uint8)
    for index, (trace, span, flags[index]) in columns.pop("parents", {}).items():
        trace_id[index], span_id[index] = list(trace.to_bytes(16)), list(span.to_bytes(8))
    facts = {
        fact: np.broadcast_to(value, count).astype(np.int64)
        for fact, value in columns.pop("facts", {}).items()
    }
    if (calls := columns.pop("calls", None)) is not None:
        calls = np.where(layer_ns < 0, NOT_MEASURED, calls)
    columns = {"thread_id": 7, "wait_ns": 0, "cpu_ns": duration_ns} | columns
    return Inferences(
        plan=plan,
        sequence=first + np.arange(count),
        start_ns=starts_ns,
        end_ns=starts_ns + duration_ns,
        layer_start_ns=layer_start_ns,
        layer_ns=layer_ns,
        trace_id=trace_id,
        parent_span_id=span_id,
        trace_flags=flags,
        errors=errors,
        facts=facts,
        layer_calls=calls,
        **{name: np.broadcast_to(value, count).astype(np.int64) for name, value in columns.items()},
    )


def batch(*runs, announce=True, **fields):
    """`runs` from one process. With `announce`, their networks and plans are new in it."""
    usual = {"process": process(), "anchor": ANCHOR, "inferences": runs}
    if announce:
        usual["plans"] = tuple({run.plan.guid: run.plan for run in runs}.values())
        usual["networks"] = tuple({p.network.guid: p.network for p in usual["plans"]}.values())
    return Batch(**usual | fields)


def every_feature():
    """Two batches with sizes, nested and repeated rows, facts, a failure, a trace and a loss."""
    facts = {size_fact("n"): [2, 3, 4], Fact("words", "{word}", "max", "Words."): [7, -1, 9]}
    times, calls = [[10, 300, 60, 5], [0] * 4, [20, 400, 0, 70_000]], [1, 3, 3, 1]
    extra = {"errors": {1: "ValueError"}, "parents": {2: (7, 8, 1)}, "wait_ns": 5}
    runs = inferences(nested_plan(), times, calls=calls, facts=facts, **extra)
    who = replace(process(), service="shop", resource=(("k8s.pod.name", "shop-0"),))
    untimed = inferences(runs.plan, 9, first=3, untimed=[0], facts={size_fact("n"): 5})
    return (
        batch(runs, process=who, dropped={"ring": 2}),
        batch(untimed, process=who, announce=False, unloaded=(runs.plan.network,), last=True),
    )


AWKWARD_NAMES = ('say "hi"', "two\nlines", "back\\slash\\n", "畳み込み é 🙂", "100%b {x} # y,z=")
