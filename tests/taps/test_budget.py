"""The sampling schedule, on calls whose durations are given."""

import random

import pytest

from layertap.taps.recording.budget import WHOLE_CALL_NS, Budget, ShiftDetector, size_class

CALL_NS, SAMPLE_NS = 10_000_000, 5_000_000


def sampled(durations_ns, share=0.01, cost_ns=SAMPLE_NS, lengths=None):
    """The numbers of the calls that a budget samples."""
    budget, chosen, quick_calls = Budget(share), [], 0
    for number, duration_ns in enumerate(durations_ns):
        if quick_calls:
            quick_calls -= 1
        elif budget.countdown <= 0:
            chosen.append(number)
            budget.spend()
            budget.charge(cost_ns)
            budget.countdown -= 1
        else:
            budget.countdown -= 1
            budget.watch(
                size_class([[lengths[number]]] if lengths else []), duration_ns, duration_ns
            )
            quick_calls = budget.take_quick_calls(number)
    return chosen


def between(numbers, start, stop):
    return sum(start <= number < stop for number in numbers)


@pytest.mark.parametrize("share", [0.01, 0.05])
@pytest.mark.parametrize("call_ns", [CALL_NS, 100_000])
def test_steady_samples_cost_most_of_the_budget_and_no_more(share, call_ns):
    chosen = sampled([call_ns] * 200_000, share, cost_ns=5 * call_ns)
    whole_calls = min(WHOLE_CALL_NS / call_ns, 0.6 * share)
    assert 0.7 * share < between(chosen, 20_000, 200_000) * 5 / 180_000 + whole_calls < share


def test_a_full_budget_samples_every_call():
    assert sampled([CALL_NS] * 50, share=1) == list(range(50))


def noisy(count):
    """A host whose speed changes by 15% every 40 calls."""
    rng = random.Random(0)
    levels = [rng.choice((CALL_NS, int(1.15 * CALL_NS))) for _ in range(count // 40)]
    return [level for level in levels for _ in range(40)]


def test_noise_neither_passes_the_budget_nor_uses_up_the_reserve():
    chosen = sampled((calls := noisy(100_000)) + [2 * CALL_NS] * 100)
    assert between(chosen, 2000, 100_000) * SAMPLE_NS / sum(calls[2000:]) < 0.01
    assert between(chosen, 100_000, 100_100) >= 6


def test_the_start_and_a_slowdown_are_sampled_densely():
    chosen = sampled([CALL_NS] * 1000 + [int(1.15 * CALL_NS)] * 100)
    assert between(chosen, 0, 100) >= 8 and between(chosen, 1000, 1100) >= 8
    assert between(chosen, 900, 1000) <= 4


@pytest.mark.parametrize("order", [list, lambda sizes: random.Random(0).sample(sizes, len(sizes))])
@pytest.mark.parametrize("slowdown", [1, 1.4])
def test_a_shift_is_seen_though_no_size_comes_twice(order, slowdown):
    lengths = order(range(100, 1100))
    factors = [slowdown if number >= 600 else 1 for number in range(1000)]
    durations_ns = [int(k * CALL_NS * (1 + n / 500)) for n, k in zip(lengths, factors, strict=True)]
    burst = between(sampled(durations_ns, cost_ns=4 * CALL_NS, lengths=lengths), 600, 660)
    assert burst >= 6 if slowdown > 1 else burst <= 1


def test_a_second_shift_is_seen_at_once_among_many_sizes():
    rng, detector = random.Random(0), ShiftDetector()
    sizes = [5 * rng.randrange(30) for _ in range(330)]
    factors = [1] * 300 + [1.2] * 15 + [2.4] * 15
    calls = zip(sizes, factors, strict=True)
    ratios = [detector.ratio_after(size, int(k * CALL_NS * (1 + size))) for size, k in calls]
    assert [ratio for ratio in ratios if ratio] == pytest.approx([1.2, 2], rel=0.05)


def test_a_short_model_that_is_much_slower_is_sampled_within_a_tenth_of_a_second():
    chosen = sampled([250_000] * 2000 + [750_000] * 1000, cost_ns=1_000_000)
    assert between(chosen, 1700, 2000) <= 1
    assert between(chosen, 2000, 2000 + 2 * 133) >= 6
