"""Softmax and the normalisations, over dense rows. A task is a row."""

import math
from collections.abc import Callable

from ..jit import FLOAT32, Code, Float, Int, Span, Value, fma, kernel, where
from . import maths


def exponentials(
    k: Code, read: Callable[[Span], Value], out: Value, size: Value
) -> tuple[Value, Value]:
    """Store exp(x - max(x)) for a row, and give the maximum and the sum in every lane."""
    top = k.variable(k.constant(-math.inf, FLOAT32, k.isa.lanes))
    for span in k.spans(size):
        top.value = top.value.at_least(span.fill_masked(read(span), -math.inf))
    largest = k.reduce_lanes(top.value, Value.at_least)
    total = k.variable(largest.like(0))
    for span in k.spans(size):
        term = maths.exp_of_negative(read(span) - largest)
        span.store(out, term)
        total.value += span.fill_masked(term, 0)
    return largest, k.reduce_lanes(total.value, Value.__add__)


def _log_of_sum(k: Code, terms: Value, size: Value, total: Value) -> Value:
    """log(total), for a row whose largest term is 1. That term would swallow a small rest."""
    result = k.variable(maths.log(total))
    with k.when(total.lane(0) < 1.001):
        small = k.variable(total.like(0))
        for span in k.spans(size):
            small.value += where(span.load(terms) < 0.5, span.load(terms), 0)
        rest = k.reduce_lanes(small.value, Value.__add__)
        result.value = rest * fma(rest, -0.5, 1)
    return result.value


@kernel
def softmax(k: Code, x: Int, out: Int, size: Int, *, logarithm: bool) -> None:
    for task in k.tasks():
        source, target = x + task * size * 4, out + task * size * 4

        def read(span: Span, source: Value = source) -> Value:
            return span.load(source)

        largest, total = exponentials(k, read, target, size)
        factor = _log_of_sum(k, target, size, total) if logarithm else 1 / total
        for span in k.spans(size):
            value = read(span) - largest - factor if logarithm else span.load(target) * factor
            span.store(target, value)


def _mean(k: Code, size: Value, term: Callable[[Span], Value]) -> Value:
    """The mean of `term` over a row, in every lane.

    Four sums run side by side, as each addition has to wait for the one before it.
    """
    lanes = k.isa.lanes
    whole = size & -(4 * lanes)
    sums = [k.variable(k.constant(0, FLOAT32, lanes)) for _ in range(4)]
    for index in k.range(0, whole, 4 * lanes):
        for i, total in enumerate(sums):
            total.value += term(Span(k, index + i * lanes, lanes))
    for span in k.spans(size, start=whole):
        sums[0].value += span.fill_masked(term(span), 0)
    both = (sums[0].value + sums[1].value) + (sums[2].value + sums[3].value)
    return k.reduce_lanes(both, Value.__add__) / size.to(FLOAT32)


def _standardiser(
    k: Code, row: Value, size: Value, epsilon: Value, centred: bool
) -> Callable[[Span], Value]:
    """Measure a row's mean and variance, and return a function that reads it standardised."""
    mean = _mean(k, size, lambda span: span.load(row)) if centred else epsilon.like(0)

    def square(span: Span) -> Value:
        deviation = span.load(row) - mean
        return deviation * deviation

    factor = 1 / (_mean(k, size, square) + epsilon).intrinsic("sqrt")
    return lambda span: (span.load(row) - mean) * factor


@kernel
def layer_norm(
    k: Code, x: Int, out: Int, size: Int, scale: Int, bias: Int, epsilon: Float, *, centred: bool
) -> None:
    """Layer normalisation, or RMS normalisation unless `centred`. Scale and bias are rows."""
    for task in k.tasks():
        standard = _standardiser(k, x + task * size * 4, size, epsilon, centred)
        for span in k.spans(size):
            k.prefetch(x + (task + 2) * size * 4, span.index * 4)
            k.prefetch(out + (task + 1) * size * 4, span.index * 4, to_write=True)
            span.store(
                out + task * size * 4, fma(standard(span), span.load(scale), span.load(bias))
            )


@kernel
def group_norm(
    k: Code,
    x: Int,
    out: Int,
    groups: Int,
    members: Int,
    pixels: Int,
    scale: Int,
    bias: Int,
    epsilon: Float,
) -> None:
    """Group and instance normalisation.

    A row is a group of `members` channels, each with a scale and a bias of its own.
    """
    size = members * pixels
    for task in k.tasks():
        standard = _standardiser(k, x + task * size * 4, size, epsilon, centred=True)
        for member in k.range(0, members):
            channel = (task % groups * members + member) * 4
            factor, shift = k.load(scale, offset=channel), k.load(bias, offset=channel)
            for part in k.spans(pixels):
                span = Span(k, part.index + member * pixels, part.lanes, part.mask)
                span.store(out + task * size * 4, fma(standard(span), factor, shift))
