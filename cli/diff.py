"""`layertap diff`: two runs side by side, and a gate for CI."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import CaptureError
from ..text import UNMEASURED, duration, listed, printable
from .inputs import history_source
from .output.atomic_files import STANDARD_OUTPUT, write_and_tell

if TYPE_CHECKING:
    from rich.console import Console

    from ..analysis.history.samples import Samples

GATE_FAILED = 3
_NOTABLE_SLOWDOWN = 0.02
_MODEL_SUFFIXES = ".onnx", ".tflite"


def _for_models(metavar: str, help: str, *names: str, **limits: Any) -> Any:
    """An option in the help's panel for model files."""
    panel = "If A and B are models, which run in turns"
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel, **limits)


def diff(
    before: Annotated[
        str,
        typer.Argument(metavar="A", help="The baseline: a capture, a collector's URL or a model."),
    ],
    after: Annotated[str, typer.Argument(metavar="B", help="What to compare with it.")],
    fail_above: Annotated[
        str | None,
        typer.Option(metavar="PERCENT", help="Exit with 3 if B is surely this much slower: 5%."),
    ] = None,
    rows: Annotated[
        int,
        typer.Option(metavar="N", min=0, help="Show the N layers that changed most; 0 for all."),
    ] = 15,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page that needs no network.")
    ] = None,
    as_json: history_source.AsJson = False,
    backends: Annotated[str, _for_models("A,B", "In order of preference.")] = "CpuAcc,CpuRef",
    threads: Annotated[int | None, _for_models("N", "Default: all.", min=1)] = None,
    inputs: Annotated[
        list[str] | None, _for_models("NAME=F.npy", "An input's file. Default: random.", "--input")
    ] = None,
    shapes: Annotated[
        list[str] | None, _for_models("NAME=1x128", "A random input's shape.", "--shape")
    ] = None,
    seconds: Annotated[int, _for_models("S", "Stop undecided after this long.", min=0)] = 30,
) -> None:
    """Compare two runs, or two models, layer by layer."""
    limit = None if fail_above is None else _parse_percent(fail_above)
    if as_json and html == STANDARD_OUTPUT:
        raise typer.BadParameter("--json already takes the standard output")

    from ..analysis.diff import diff as compare

    if _are_models(before, after):
        from .inputs.model_pair import ModelPair

        files, names = (Path(before), Path(after)), backends.replace(",", " ").split()
        pair = ModelPair(files, names, threads, inputs or [], shapes or [])
        sides, paired = pair.compare(limit, seconds)
    elif threads or inputs or shapes:
        raise typer.BadParameter("--threads, --input and --shape are for model files")
    else:
        sides, paired = [_read_samples(before), _read_samples(after)], None
    answer = compare(sides[0], sides[1], paired)
    try:
        if html:
            from ..exporters.report.page import comparison_data, render_html

            title = f"A: {before}, B: {after}"
            write_and_tell(html, render_html(comparison_data(answer, sides[0], sides[1]), title))
        if as_json:
            history_source.print_json(answer)
        elif not html:
            _print(answer, rows)
    finally:  # the verdict stands even if a reader, such as head, has left
        if limit is not None:
            if added := answer["added_networks"]:
                typer.echo(printable(f"not judged, as A lacks them: {listed(added)}"), err=True)
            _gate(answer["networks"], limit)


def _are_models(*sources: str) -> bool:
    models = [
        Path(source).suffix.lower() in _MODEL_SUFFIXES and not history_source.is_url(source)
        for source in sources
    ]
    if any(models) and not all(models):
        raise typer.BadParameter(
            "a model can be compared only with a model; `layertap run --record` makes its capture"
        )
    return all(models)


def _print(answer: dict[str, Any], rows: int) -> None:
    from .output.findings import print_findings
    from .output.table import console

    output = console()
    print_findings(answer["findings"], output)
    if not answer["findings"]:
        output.print(f"{_why_no_findings(answer['networks'])}\n")
    for network in answer["networks"]:
        _print_network(network, rows, output)
    for side, names in (("A", answer["removed_networks"]), ("B", answer["added_networks"])):
        if names:
            output.print(printable(f"Only in {side}: {listed(names, 10)}"))


def _gate(networks: list[dict[str, Any]], limit: float) -> None:
    """Exit with `GATE_FAILED` if any network is surely slower by more than `limit`.

    A network that ran too seldom to have a confidence interval neither passes nor fails.
    """
    unjudged = [network["name"] for network in networks if network["interval_ns"] is None]
    if unjudged:
        problem = f"--fail-above cannot judge {listed(unjudged)}: too few inferences after warm-up"
        if len(unjudged) == len(networks):
            raise CaptureError(problem)
        typer.echo(printable(problem), err=True)
    worst = max(networks, key=lambda network: network["sure_slowdown"])
    if worst["sure_slowdown"] > limit:
        verdict = f"{worst['name']} is {worst['sure_slowdown']:.1%} slower"
        typer.echo(printable(f"{verdict}, and the limit is {100 * limit:g}%"), err=True)
        raise typer.Exit(GATE_FAILED)
    if (paired := worst["paired"]) and paired["high"] >= limit:
        typer.echo(f"undecided, so B passes: {_paired_text(paired)}; see --seconds", err=True)


def _paired_text(paired: dict[str, Any]) -> str:
    return "{median:+.1%} ({low:+.1%} to {high:+.1%}) in {pairs:,} pairs of turns".format(**paired)


def _parse_percent(text: str) -> float:
    """Parse a percentage such as `5%` into a fraction."""
    found = re.fullmatch(r"\+?(\d+(?:[.,]\d*)?|\.\d+)\s*(%?)", text.strip())
    percent = float(found[1].replace(",", ".")) if found else 0
    # A bare 0.05 may mean 5% or a hundredth of that.
    if not found or (0 < percent < 1 and not found[2]):
        raise typer.BadParameter(
            f"{text!r} is not a percentage, such as 5%", param_hint="--fail-above"
        )
    return percent / 100


def _read_samples(source: str) -> "dict[str, Samples]":
    """Each network's samples, from a capture or a collector's URL."""
    from ..analysis.history.samples_json import from_json

    if history_source.is_url(source):
        sent = history_source.fetch_json(source, "profile.json", "samples")["samples"]
        found = {name: from_json(samples) for name, samples in sent.items()}
    else:
        found = {
            network.name: network.calls for network in history_source.read_history(source).networks
        }
    if not any(map(len, found.values())):
        raise CaptureError(f"{source} has no timed inference to compare")
    return {name: samples for name, samples in found.items() if len(samples)}


def _why_no_findings(networks: list[dict[str, Any]]) -> str:
    if any(network["interval_ns"] is None for network in networks):
        return "There are too few inferences to tell a change from noise."
    if any(network["sure_slowdown"] > _NOTABLE_SLOWDOWN for network in networks):
        return "B is slower, but no layer stands out. Was the machine the same, and as busy?"
    limits = (f"{x['name']}: {x['sensitivity']['summary']}" for x in networks)
    return printable(f"Nothing became slower beyond noise. {' '.join(limits)}")


def _print_network(network: dict[str, Any], rows: int, output: "Console") -> None:
    from .output.findings import signed_duration
    from .output.table import cells, plain_table

    def change(entry: dict[str, Any]) -> list[str]:
        margin_ns = entry["interval_ns"] and entry["interval_ns"][1] - entry["delta_ns"]
        margin = UNMEASURED if margin_ns is None else f"±{duration(margin_ns)}"
        times = duration(entry["before_ns"]), duration(entry["after_ns"])
        return [*times, signed_duration(entry["delta_ns"]), margin]

    old, new, delta, margin = change(network)
    spread = f" {margin}" if network["interval_ns"] else ""
    ratio = network["delta_ns"] / network["before_ns"]
    heading = f"{network['name']}: median {old} to {new} ({ratio:+.1%}, {delta}{spread})"
    output.print(printable(heading), style="bold")
    if shape := network["scaled_to"]:
        output.print(printable(f"The inputs vary in size, so all times are scaled to {shape}."))
    if network["paired"]:
        output.print(f"Run side by side, B takes {_paired_text(network['paired'])}.")
    for side, replaced in zip("AB", network["replaced"], strict=True):
        if replaced:
            output.print(f"{side} holds several models or backends: the last loaded is compared.")

    layers = network["layers"]
    largest = sorted(layers, key=lambda layer: -abs(layer["delta_ns"]))[: rows or None]
    table = plain_table(["Layer", "Backend"], ["A", "B", "Change", "95%"])
    for layer in sorted(largest, key=lambda layer: -layer["delta_ns"]):
        backends = layer["previous_backend"] or "new", layer["backend"] or "gone"
        low_ns, high_ns = layer["interval_ns"] or (0, 0)
        fused = " ({} > {} layers)".format(*layer["rows"]) if max(layer["rows"]) > 1 else ""
        row = [layer["name"] + fused, " > ".join(dict.fromkeys(backends)), *change(layer)]
        table.add_row(*cells(row), style="dim" if low_ns <= 0 <= high_ns else None)
    output.print(
        table if layers else "The layers cannot be compared, as a side has no layer times."
    )
    if len(layers) > len(largest):
        output.print(f"{len(layers) - len(largest):,} more changed less; --rows 0 shows all.")
    for verb in ("added", "removed"):
        if network[verb]:
            output.print(printable(f"{verb.capitalize()}: {listed(network[verb], 10)}"))
