"""`layertap demo`: runs a built-in network, causes a regression in it, and explains it."""

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from ..errors import CaptureError, LayertapError
from ..text import counted, printable
from .output.atomic_files import replacing

REGRESSED_LAYER = "block2.conv1"
_CONNECT_SECONDS = 30


def demo(
    folder: Annotated[
        Path, typer.Option(metavar="PATH", help="Where to leave the captures and the report.")
    ] = Path("layertap-demo"),
    iterations: Annotated[
        int, typer.Option(metavar="N", min=20, help="Inferences before the regression, and after.")
    ] = 500,
) -> None:
    """See it all work, with no model and no server."""
    from ..analysis.history.sink import History
    from ..exporters.report.document import document
    from ..exporters.report.page import PageData, render_html
    from ..pipe import Collector
    from .output.findings import print_findings
    from .output.layer_table import print_report
    from .output.table import console

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CaptureError(f"cannot make the folder {folder}: {error.strerror}") from error
    output, history = console(), History()
    before, after, page = (
        folder / name for name in ("1-before.ltap", "2-after.ltap", "report.html")
    )

    def run(capture: Path, unfrozen: str | None) -> None:
        with tempfile.TemporaryDirectory(prefix="layertap-") as private:
            address = f"{private}/socket"
            with Collector([address], [history]):
                _run(address, capture, unfrozen, iterations)

    output.print(
        f"1. A small image classifier runs {counted(iterations, 'time')} on CpuAcc, and sends its "
        "timings through a socket to a collector.",
        style="bold",
    )
    output.print("The first run on a machine compiles its kernels.\n", style="dim")
    run(before, None)
    print_report(document(history.snapshot()), output)

    output.print("\n2. A careless export of it is deployed. What changed?\n", style="bold")
    run(after, REGRESSED_LAYER)
    report = PageData(history.snapshot()).whole()
    print_findings(report["findings"], output)
    with replacing(page) as draft:
        draft.write_bytes(render_html(report, "Demo"))

    output.print("3. Look further.\n", style="bold")
    for line in (
        page.resolve().as_uri(),
        shlex.join(["layertap", "explain", str(folder)]),
        shlex.join(["layertap", "diff", str(before), str(after)]),
    ):
        output.print(f"  {printable(line)}", soft_wrap=True)


def _run(address: str, capture: Path, unfrozen: str | None, iterations: int) -> None:
    """Run the classifier, recording to `capture` and sending to the collector at `address`."""
    from ..pipe import ProfilingOptions
    from ..runtime import InferenceSession
    from .inputs.demo_network import classifier

    graph, feeds = classifier(unfrozen)
    profiling = ProfilingOptions(address=address, record=capture)
    with InferenceSession(graph, threads=1, profiling=profiling) as session:
        if not session.runtime.profiling_service.wait_for_profiler(_CONNECT_SECONDS):
            raise LayertapError(f"the demo's collector did not answer at {address}")
        for _ in range(iterations):
            session.run(None, feeds)
