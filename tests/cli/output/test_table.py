import io

from rich.console import Console

from layertap.cli.output.table import print_report
from layertap.pipe.model import Fallback
from layertap.pipe.statistics import Statistics
from tests.support import batches


def statistics_of(names, layer_ns=1000, **rows):
    statistics = Statistics()
    statistics.add(batches.inferences(batches.plan(names, rows=rows), layer_ns, 10))
    return statistics.to_json()


def test_shares_and_fallbacks_are_shown(capsys):
    declined = {"backend": "CpuRef", "fallbacks": (Fallback("CpuAcc", "dilated"),)}
    print_report(statistics_of(["a", "b"], [1000, 3000], b=declined))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "a Conv CpuAcc 1.00 µs 1.00 µs 25.0%" in lines
    assert "(outside layers) 0.0%" in lines
    assert "* CpuAcc declined b: dilated" in lines


def test_names_stay_text_and_whole_in_a_pipe(capsys):
    print_report(statistics_of(["[bold]", "\x1b[2J", ":smile:", "x" * 300]))
    text = capsys.readouterr().out
    assert "\x1b" not in text
    assert all(name in text for name in ["[bold]", r"\x1b[2J", ":smile:", "x" * 300])


def test_a_long_name_never_pushes_figures_off_a_narrow_terminal():
    output = Console(file=io.StringIO(), width=80, force_terminal=True, color_system=None)
    print_report(statistics_of(["/encoder/layer.0" * 6]), output)
    lines = output.file.getvalue().splitlines()
    assert max(map(len, lines)) <= 80
    assert any(line.split()[-3:] == ["1.00", "µs", "100.0%"] for line in lines)
