"""Facts, nested and repeated rows, and reports after the fact, from a recorder to a sink."""

from contextlib import nullcontext

import pytest

from layertap.errors import ConfigurationError
from layertap.pipe import Stages
from layertap.pipe.model import NOT_MEASURED, Fact, RowTimes, facts
from tests.support import batches as make
from tests.support.pipe import Kept

TOKENS = Fact("tokens", "{token}")


class Symbolic(Kept):
    symbolic_plans = True


def values(kept, fact):
    found = [
        pair
        for runs in kept.all("inferences")
        for pair in zip(runs.sequence.tolist(), runs.fact(fact).tolist(), strict=True)
    ]
    return [value for _, value in sorted(found)]


def test_a_noted_fact_is_of_one_inference_unless_it_is_kept(start, kept):
    service = start(sinks=[kept])
    recorder = service.recorder(make.plan())
    for value, keep in (None, 0), (5, 0), (None, 0), ("x", 0), (1 << 70, 0), (9, 1), (None, 0):
        recorder.begin()
        if value is not None:
            recorder.note(TOKENS, value, keep=keep)
        recorder.stamps[1:] = recorder.stamps[0] + [1, 3, 6]
        recorder.commit()
    service.close()
    assert values(kept, "tokens") == [-1, 5, -1, -1, -1, 9, 9]
    assert kept.column("layer_ns") == [[1, 2, 3]] * 7


def test_facts_past_the_limit_are_left_out(start, kept):
    service = start(sinks=[kept])
    recorder = service.recorder(make.plan())
    for index in range(facts.MAX_FACTS):
        recorder.note(Fact(f"fact_{index}"), index)
    recorder.report(1, 2)
    service.close()
    assert values(kept, "fact_3") == [3]
    assert len(kept.all("inferences")[0].facts) <= facts.MAX_FACTS


@pytest.mark.parametrize("fields", [("Tokens",), ("two words",), ("",), ("x", "", "median")])
def test_a_bad_fact_is_refused_where_it_is_declared(fields):
    with pytest.raises(ConfigurationError):
        Fact(*fields)


def test_reports_after_the_fact(start, kept):
    service = start(sinks=[kept])
    recorder = service.recorder(make.plan())
    recorder.report(100, 200)
    recorder.note(facts.SAMPLED, 1)
    recorder.report(300, 400, RowTimes([300, 310, 390], [10, 80, 0], [1, 4, 0]), thread_id=77)
    recorder.report(500, 600, lambda: RowTimes([500, NOT_MEASURED, 520], [7, 8, 9]))
    recorder.report(700, 800, RowTimes([1, 2], [3, 4]), error_type="KeyError")
    recorder.report("soon", None)
    service.close()
    none = [NOT_MEASURED] * 3
    assert kept.column("layer_ns") == [none, [10, 80, 0], [7, NOT_MEASURED, 9], none]
    assert kept.all("inferences")[-1].layer_calls.tolist() == [[1, 4, 0], [1, -1, 1], none]
    assert dict(kept.all("inferences")[-1].errors) == {2: "KeyError"}
    assert (kept.column("duration_ns"), kept.column("thread_id")[1]) == ([100] * 4, 77)
    assert values(kept, facts.SAMPLED) == [-1, 1, -1, -1]
    assert kept.dropped == {"ring": 1}


def test_only_a_sink_that_asks_gets_plans_over_symbols(start, kept):
    service, plan = start(sinks=[kept, symbolic := Symbolic()]), make.symbolic_plan("ab")
    recorder = service.recorder(plan)
    for n in (3, 5, 3):
        recorder.note(facts.size_fact("n"), n)
        recorder.report(100, 200)
        service.flush()
    service.retire_plan(plan)
    service.close()
    assert symbolic.all("plans") == symbolic.all("retired") == [plan]
    assert [runs.sizes(0) for runs in symbolic.all("inferences")] == [{"n": n} for n in (3, 5, 3)]
    three, five = kept.all("plans")
    assert [runs.plan for runs in kept.all("inferences")] == [three, five, three]
    assert set(kept.all("retired")) == {three, five}
    assert (five.input_shapes, five.symbols) == ((("input", (5, 8)),), ())
    row = five.workloads[1]
    assert (row.flops, row.bytes, row.output_shapes) == (10_000, 164, ((5, 8),))


@pytest.mark.parametrize("laps", range(4))
def test_stages_that_fail_keep_their_finished_laps(start, kept, laps):
    service = start(sinks=[kept])
    stages = Stages(service, "job", ["a", "b", "c"])
    for count, error in (3, None), (laps, KeyError):
        with pytest.raises(KeyError) if error else nullcontext(), stages.run() as lap:
            for _ in range(count):
                lap()
            if error:
                raise error
    service.close()
    assert [ns >= 0 for ns in kept.column("layer_ns")[1]] == [row < laps for row in range(3)]
