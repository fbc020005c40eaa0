"""`layertap explain`: what changed, when, and why."""

from typing import Annotated

import typer

from ..errors import CaptureError
from .inputs import history_source


def explain(
    capture: history_source.Capture,
    trace: Annotated[
        str | None,
        typer.Option(
            "--trace",
            "--trace-id",
            metavar="ID",
            help="Show one inference, by its trace id or its number.",
        ),
    ] = None,
    since: history_source.Since = None,
    until: history_source.Until = None,
    as_json: history_source.AsJson = False,
) -> None:
    """Find what got slower, since when, and why."""
    from ..analysis.explain_json import explanation, found_inferences
    from ..analysis.history.time_range import TimeRange
    from ..analysis.history.timelines import InferenceQuery
    from .output.findings import print_explanation, print_inference
    from .output.table import console

    wanted = None if trace is None else InferenceQuery.parse(trace)
    span = TimeRange.parse(since, until)
    if live := history_source.is_url(capture):
        query = ({"trace": trace} if trace else {}) | (span.as_query() if span else {})
        answer = history_source.fetch_json(capture, "explain.json", "findings", query)
    else:
        snapshot = history_source.read_history(capture, wanted, span)
        answer = explanation(snapshot)
        answer |= {"inferences": found_inferences(snapshot)} if wanted else {}
    if wanted and not answer["inferences"]:
        hint = "; a collector keeps only recent and slow ones, but its recordings have all" * live
        raise CaptureError(f"{capture} has no inference {trace}{hint}")

    if as_json:
        history_source.print_json(answer)
    elif wanted:
        for inference in answer["inferences"]:
            print_inference(inference, console())
    else:
        print_explanation(answer, console())
