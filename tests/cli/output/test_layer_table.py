import io
from dataclasses import replace

from rich.console import Console

from layertap.cli.output.layer_table import print_report
from layertap.pipe.model import Fallback, Preparation
from layertap.pipe.model.facts import RUN_QUEUE, SAMPLED
from layertap.pipe.statistics import Statistics
from tests.support import batches
from tests.support.whole_calls import looping_calls


def statistics_of(names, layer_ns=1000, **rows):
    statistics = Statistics()
    statistics.add(batches.inferences(batches.plan(names, rows=rows), layer_ns, 10))
    return statistics.to_json()


def test_shares_and_fallbacks_are_shown(capsys):
    declined = {"backend": "CpuRef", "fallbacks": (Fallback("CpuAcc", "dilated"),)}
    print_report(statistics_of(["a", "b"], [1000, 3000], b=declined))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "a Conv CpuAcc 1.00 µs 1.00 µs 25.0%" in lines
    assert "(other) 0.0%" in lines
    assert "* CpuAcc declined b: dilated" in lines


def lines_of(runs, capsys):
    statistics = Statistics()
    statistics.add(runs)
    print_report(statistics.to_json())
    return capsys.readouterr().out.splitlines()


def test_the_whole_call_is_in_the_table_with_nested_rows_indented(capsys):
    lines = lines_of(looping_calls(), capsys)
    assert lines[1].split()[3] == "Calls"
    assert [(line[:10].rstrip(), line.split()[-1]) for line in lines[3:10]] == [
        ("loop", "10.0%"), ("  body", "40.0%"), ("    branch", "-"),
        ("(inputs)", "20.0%"), ("(planning)", "15.0%"), ("(resume)", "10.0%"), ("(other)", "5.0%"),
    ]  # fmt: skip
    assert [line.split()[3] for line in lines[3:6]] == ["1", "4", "0"]


def test_parts_that_were_not_measured_are_left_out(capsys):
    lines = lines_of(batches.inferences(batches.plan("a"), 1000, 4, untimed=range(4)), capsys)
    assert [" ".join(line.split()) for line in lines if line[0] == "("] == ["(not timed) 100.0%"]


def test_the_load_and_sampling_are_told_under_the_table(capsys):
    parts = Preparation((("parsing", 1_000_000), ("compiling", 4_000_000)), (("kernels", 7, 2),))
    plan = batches.plan(network=replace(batches.plan().network, preparation=parts))
    runs = batches.inferences(plan, 1000, 4, untimed=[1, 2, 3], facts={SAMPLED: [1, 0, 0, 0]})
    assert lines_of(runs, capsys)[-3:] == [
        "Loaded in 5.00 ms: parsing 1.00 ms, compiling 4.00 ms. Cache hits: kernels 7 of 9.",
        "Layer times come from a sample: 25.0% of executions.",
        "The network's p50 and p99 leave out 1 sampled inference.",
    ]


def test_a_busy_machine_is_told_under_the_table(capsys):
    quiet, busy = (
        lines_of(batches.inferences(batches.plan("ab"), 500, facts={RUN_QUEUE: ns}), capsys)
        for ns in (100, 400)
    )
    assert busy[:-1] == quiet and "waited for a processor for 40%" in busy[-1]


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
