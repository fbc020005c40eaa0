"""Findings and single inferences, as text for a terminal."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from ...pipe.model.facts import CPU, OVERHEAD, SAMPLED, WAIT
from ...text import UNMEASURED, counted, duration, printable
from .table import bar, cells, indented_names, plain_table

MAX_FINDINGS = 10
_MAX_OUTLIERS = 3
_SHOWN_APART = {fact.name for fact in (WAIT, CPU, SAMPLED, *OVERHEAD.values())}
_AFTER_LAYERS = ("resume", "other")


def signed_duration(ns: float) -> str:
    """A duration with its sign, such as `+1.20 ms`."""
    return f"{'+' if ns > 0 else ''}{duration(ns)}"


def print_findings(findings: Sequence[dict[str, Any]], output: Console) -> None:
    """Print the first `MAX_FINDINGS` findings, each with its cost, evidence and advice."""
    for finding in findings[:MAX_FINDINGS]:
        cost = Text(
            signed_duration(finding["delta_ns"]), "bold red" if finding["delta_ns"] > 0 else "bold"
        )
        where = printable(f" in {finding['network']}{_onset_text(finding)}")
        kind = printable(f" ({finding['kind']})") if finding.get("kind") else ""
        output.print(Text.assemble(cost, "  ", (finding["cause"], "bold"), kind, where))
        _print_indented(output, finding["summary"])
        for fact in finding["evidence"]:
            _print_indented(output, fact, "dim")
        _print_advice(finding, output)
        output.print()
    if len(findings) > MAX_FINDINGS:
        output.print(f"{len(findings) - MAX_FINDINGS:,} more cost less; --json lists them all.\n")


def print_explanation(explanation: dict[str, Any], output: Console) -> None:
    """Print the JSON of `explain`: the findings, then a verdict on each network."""
    findings, networks = explanation["findings"], explanation["networks"]
    print_findings(findings, output)
    if not networks:
        output.print("No inference was recorded.")
    for network in networks:
        name, seen = network["name"], counted(network["inferences"], "inference")
        if any(finding["network"] == name for finding in findings):
            verdict = Text(printable(f"{name}: {seen}."))
        elif network["too_few"]:
            verdict = Text(printable(f"{name}: too few runs to tell a change from noise ({seen})."))
        else:
            limits = network.get("sensitivity", {}).get("summary", "")  # an old collector has none
            verdict = Text(printable(f"{name}: no slowdown found in {seen}. {limits}"), "green")
        output.print(verdict)
        for cost in explanation["standing"]:
            if cost["network"] == name:
                _print_indented(output, f"Not a change, but a cost: {cost['summary']}", "yellow")
                _print_advice(cost, output)
        for outlier in network["outliers"][:_MAX_OUTLIERS]:
            _print_indented(output, _latency_sentence(outlier))
        if network["outliers"]:
            first = network["outliers"][0]["inference"]
            _print_indented(
                output, f"For a whole timeline: layertap explain --trace {first} ...", "dim"
            )
    if dropped := explanation["dropped_inferences"]:
        output.print(Text(f"Dropped on the way: {counted(dropped, 'inference')}.", "yellow"))


def print_inference(inference: dict[str, Any], output: Console) -> None:
    """Print one inference's timeline, with each layer's time beside its usual time."""
    output.print(Text(printable(f"{inference['network']}: {_latency_sentence(inference)}"), "bold"))
    facts = {
        "Trace": inference["trace_id"],
        "Began": inference["unix_ns"] and _local_time(inference["unix_ns"]),
        "Process": inference["process"],
        "Service": inference.get("service"),
        "Input": inference["shape"],
        "Sizes": ", ".join(f"{name} {n:,}" for name, n in inference.get("sizes", {}).items()),
        "Waited": inference["wait_ns"] and duration(inference["wait_ns"]),
        "CPU time": inference["cpu_ns"] and duration(inference["cpu_ns"]),
        "Facts": _facts_text(inference.get("facts", {})),
        "Failed": inference["error"],
        "Warm-up": inference["warm_up"] and "yes",
        "Sampled": inference.get("sampled") and "yes: timing its layers may have slowed it",
        "Layers": not inference["layers"] and "not timed",
    }
    for name, value in facts.items():
        if value:
            _print_indented(output, f"{name:9}{value}")
    rows = _timeline_rows(inference)
    repeats = any(row.get("parent") or row.get("calls", 1) != 1 for row in rows)
    figures = ["Calls"] * repeats + ["Start", "Took", "Usual", "Excess", ""]
    table = plain_table(["Layer", "Backend"], figures)
    longest_ns = max((row["duration_ns"] for row in rows), default=0) or 1
    for name, row in zip(indented_names(rows), rows, strict=True):
        ns, usual_ns = row["duration_ns"], row["usual_ns"]
        excess = UNMEASURED if usual_ns is None else signed_duration(ns - usual_ns)
        times = *map(duration, (row["start_ns"], ns, usual_ns)), excess, bar(ns / longest_ns)
        calls = [f"{row['calls']:,}" if "calls" in row else ""] * repeats
        plain = None if row["backend"] else "dim"
        style = "red" if row["name"] == _held_up_in(inference) else plain
        table.add_row(*cells([name, row["backend"], *calls, *times]), style=style)
    if table.rows:
        output.print(table)


def _print_advice(finding: dict[str, Any], output: Console) -> None:
    if advice := finding.get("advice"):
        _print_indented(output, f"Next: {advice}", "cyan")


def _timeline_rows(inference: dict[str, Any]) -> list[dict[str, Any]]:
    """An inference's layers, between the measured parts that come before and after them."""
    before: list[dict[str, Any]] = []
    after: list[dict[str, Any]] = []
    for part, ns in inference.get("overhead_ns", {}).items():
        if ns is not None:
            usual_ns = inference["usual_overhead_ns"][part]
            times = {"start_ns": None, "duration_ns": ns, "usual_ns": usual_ns}
            side = after if part in _AFTER_LAYERS else before
            side.append({"name": f"({part})", "backend": "", **times})
    return [*before, *inference["layers"], *after]


def _facts_text(facts: dict[str, dict[str, Any]]) -> str:
    """The facts that have no line or row of their own."""
    return ", ".join(
        f"{name.removesuffix('_ns')} {duration(fact['value'])}"
        if fact["unit"] == "ns"
        else f"{name} {fact['value']:,}"
        for name, fact in facts.items()
        if name not in _SHOWN_APART
    )


def _held_up_in(inference: dict[str, Any]) -> str | None:
    """The name of the row, a layer or a part, that took most of an outlier's extra time."""
    part = inference.get("held_up_in_part")
    return inference["held_up_in"] or (f"({part})" if part else None)


def _latency_sentence(inference: dict[str, Any]) -> str:
    """One sentence on how long an inference took, and where it was held up."""
    text = f"Inference {inference['inference']:,} took {duration(inference['latency_ns'])}"
    if inference["usual_ns"] is not None:
        text += f" (usually {duration(inference['usual_ns'])})"
    if place := _held_up_in(inference):
        text += f", held up in {place}"
    cpu_ns, busy_ns = inference["cpu_ns"], inference["latency_ns"] - (inference["wait_ns"] or 0)
    if busy_ns < inference["latency_ns"] / 2:
        text += ", mostly waiting for its turn"
    elif cpu_ns is not None and cpu_ns < busy_ns * 2 / 3:
        text += " while off the CPU" if place else ", much of it off the CPU"
    return f"{text}."


def _onset_text(finding: dict[str, Any]) -> str:
    """When a finding began and ended, as a clause; empty if it has no onset."""
    onset, ended, at = (finding[k] for k in ("onset_inference", "ended_inference", "onset_unix_ns"))
    if onset is None:
        return ""
    span = f", from inference {onset:,} to {ended:,}" if ended else f", since inference {onset:,}"
    return f"{span} ({_local_time(at)})" if at else span


def _local_time(unix_ns: int) -> str:
    return f"{datetime.fromtimestamp(unix_ns / 1e9).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def _print_indented(output: Console, text: str, style: str = "") -> None:
    output.print(Padding.indent(Text(printable(text), style), 2))
