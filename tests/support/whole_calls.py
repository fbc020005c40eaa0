"""Builds inferences that have sizes, nested rows and time outside their layers."""

from dataclasses import replace

import numpy as np

from layertap.pipe.model.facts import (
    DECODE_TOKENS,
    INPUTS,
    MINOR_FAULTS,
    PLANNING,
    PREFILL_TOKENS,
    RESUME,
    size_fact,
)
from tests.support import batches


def with_parts(runs, inputs=None, planning=None, resume=None, other=0):
    """The runs lengthened by these parts, each a number, a column, or None for not measured."""
    parts = {INPUTS: inputs, PLANNING: planning, RESUME: resume}
    facts = {
        fact: np.broadcast_to(ns, len(runs)).astype(np.int64)
        for fact, ns in parts.items()
        if ns is not None
    }
    added_ns = sum(facts.values(), np.zeros(len(runs), np.int64)) + other
    delay_ns = np.cumsum(added_ns) - added_ns
    rows_delay_ns = delay_ns + facts.get(INPUTS, 0) + facts.get(PLANNING, 0)
    return replace(
        runs,
        start_ns=runs.start_ns + delay_ns,
        end_ns=runs.end_ns + delay_ns + added_ns,
        cpu_ns=runs.cpu_ns + added_ns,
        layer_start_ns=runs.layer_start_ns + rows_delay_ns[:, None] * (runs.layer_ns >= 0),
        facts={**runs.facts, **facts},
    )


def at_lengths(plan, lengths, ns_per_token, **columns):
    """A run of a `symbolic_plan` for each length, with times in proportion to it."""
    lengths = np.asarray(lengths)
    facts = {size_fact("n"): lengths} | columns.pop("facts", {})
    return batches.inferences(plan, lengths[:, None] * ns_per_token, facts=facts, **columns)


def nested(plan):
    """The plan with each row inside the one before it, and in a module of its name."""
    parents = [None, *(row.guid for row in plan.workloads)]
    rows = (
        replace(row, parent=parent, layer=replace(row.layer, module=f"model.{row.layer.name}"))
        for row, parent in zip(plan.workloads, parents, strict=False)
    )
    return replace(plan, workloads=tuple(rows))


def looping_calls(count=20):
    """Calls of 10 µs: a loop, its body four times, a branch that is not taken, and all parts."""
    plan = nested(batches.plan(["loop", "body", "branch"]))
    runs = batches.inferences(
        plan, [1000, 4000, 0], count, calls=[1, 4, 0], facts={MINOR_FAULTS: 3}
    )
    return with_parts(runs, inputs=2000, planning=1500, resume=1000, other=500)


def transformer(blocks=3, network="net"):
    """A plan over `n`: an embedding, blocks of attention, a view and an MLP, and a bare head."""
    kinds = {"embed": ("Gather", "model.embed")}
    for i in range(blocks):
        block = f"model.layers.{i}"
        kinds[f"attend{i}"] = "Attention", f"{block}.attn"
        kinds[f"view{i}"] = "Reshape", f"{block}.attn"
        kinds[f"up{i}"] = "MatMul", f"{block}.mlp.up"
        kinds[f"down{i}"] = "MatMul", f"{block}.mlp.down"
    kinds["head"] = "MatMul", None
    plan = batches.symbolic_plan(list(kinds), network)
    rows = tuple(
        replace(row, layer=replace(row.layer, op=op, module=module))
        for row, (op, module) in zip(plan.workloads, kinds.values(), strict=True)
    )
    described = replace(plan.network, layers=tuple(row.layer for row in rows))
    return replace(plan, network=described, workloads=rows)


def token_ns(blocks=3):
    """What each row of `transformer` takes for one token."""
    return np.array([1000, *[2000, 0, 4000, 3000] * blocks, 5000])


def generation(prompts=(10, 30), steps=9, blocks=3, **columns):
    """For each prompt, a prefill of that many tokens and `steps` calls of decode."""
    prefill = np.array([[n, *[0] * steps] for n in prompts]).ravel()
    facts = {PREFILL_TOKENS: prefill, DECODE_TOKENS: prefill == 0}
    runs = at_lengths(
        transformer(blocks), prefill.clip(1), token_ns(blocks), facts=facts, **columns
    )
    return with_parts(runs, inputs=500)
