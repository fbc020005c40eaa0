"""Kernels that run along the middle axis of a dense [outer, size, inner] tensor."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..jit import INT32, INT64, Code, DType, Int, Span, Value, kernel, where
from . import maths

COLUMN_VECTORS = 4
"""Vectors summed side by side, to hide the time that an addition takes."""
_TERMS_PER_PARTIAL_SUM = 1024
"""Sums restart after so many terms, which keeps the rounding error of a long one small."""


def larger(x: Value, y: Value) -> Value:
    """The maximum, which is NaN if either is."""
    return where(y.differs(y), y, x.at_least(y))


def smaller(x: Value, y: Value) -> Value:
    return where(y.differs(y), y, x.at_most(y))


class Reduction(NamedTuple):
    """A reduction, as after(combine(before(x0), before(x1), ...), count)."""

    combine: Callable[[Value, Value], Value] = Value.__add__
    start: float = 0
    before: Callable[[Value], Value] = lambda x: x
    after: Callable[[Value, Value], Value] = lambda total, count: total

    def neutral(self, dtype: DType) -> float:
        """The starting value for `dtype`. For integers, a limit stands in for an infinity."""
        if dtype.kind == "f" or math.isfinite(self.start):
            return self.start
        return np.iinfo(dtype).max if self.start > 0 else np.iinfo(dtype).min


REDUCTIONS = {
    "Sum": Reduction(),
    "Mean": Reduction(after=lambda total, count: total / count),
    "Max": Reduction(larger, -math.inf),
    "Min": Reduction(smaller, math.inf),
    "Prod": Reduction(Value.__mul__, 1),
    "L1": Reduction(before=abs),
    "SumSquare": Reduction(before=lambda x: x * x),
    "L2": Reduction(before=lambda x: x * x, after=lambda total, count: total.intrinsic("sqrt")),
    "LogSum": Reduction(after=lambda total, count: maths.log(total)),
}


@kernel
def reduce_rows(k: Code, x: Int, out: Int, size: Int, *, kind: str, dtype: DType) -> None:
    """Reduce contiguous rows, which is the case where `inner` is 1. A task is a row."""
    rule, lanes = REDUCTIONS[kind], k.isa.lanes
    neutral = k.constant(rule.neutral(dtype), dtype, lanes)
    for task in k.tasks():
        total = k.variable(neutral)
        for start in k.range(0, size, _TERMS_PER_PARTIAL_SUM):
            row, part = x + (task * size + start) * dtype.itemsize, k.variable(neutral)
            for span in k.spans((size - start).at_most(_TERMS_PER_PARTIAL_SUM)):
                term = rule.before(span.load(row, dtype, rule.neutral(dtype)))
                part.value = rule.combine(part.value, term)
            total.value = rule.combine(total.value, part.value)
        result = rule.after(k.reduce_lanes(total.value, rule.combine).lane(0), size.to(dtype))
        k.store(out, result, offset=task * dtype.itemsize)


@kernel
def reduce_columns(
    k: Code, x: Int, out: Int, size: Int, inner: Int, *, kind: str, dtype: DType
) -> None:
    """Reduce the middle axis where `inner` is above 1. A task is (outer, vectors of inner)."""
    rule, lanes = REDUCTIONS[kind], COLUMN_VECTORS * k.isa.lanes
    neutral = k.constant(rule.neutral(dtype), dtype, lanes)
    groups, row_bytes = (inner + lanes - 1) // lanes, inner * dtype.itemsize
    for task in k.tasks():
        outer, column = task // groups, task % groups * lanes
        span = Span(k, column, lanes, k.mask((inner - column).at_most(lanes), lanes))
        total = k.variable(neutral)
        for start in k.range(0, size, _TERMS_PER_PARTIAL_SUM):
            part = k.variable(neutral)
            for i in k.range(start, size.at_most(start + _TERMS_PER_PARTIAL_SUM)):
                term = rule.before(span.load(x + (outer * size + i) * row_bytes, dtype))
                part.value = rule.combine(part.value, term)
            total.value = rule.combine(total.value, part.value)
        span.store(out + outer * row_bytes, rule.after(total.value, size.to(dtype)))


@kernel
def arg_extreme(
    k: Code,
    x: Int,
    out: Int,
    size: Int,
    inner: Int,
    *,
    last: bool,
    largest: bool,
    dtype: DType,
    in_rows: bool,
) -> None:
    """ArgMax and ArgMin: find the extreme, then where it is. NaN wins, as in numpy.

    A task is a row where `inner` is 1, and else (outer, a vector of inner).
    """
    rule, lanes, item = REDUCTIONS["Max" if largest else "Min"], k.isa.lanes, dtype.itemsize
    neutral, nowhere = rule.neutral(dtype), -1 if last else np.iinfo(INT32).max
    choose, groups = larger if last else smaller, (inner + lanes - 1) // lanes
    for task in k.tasks():
        outer, column = (
            (task, k.constant(0)) if in_rows else (task // groups, task % groups * lanes)
        )
        line = x + outer * size * inner * item
        columns = Span(k, column, lanes, k.mask((inner - column).at_most(lanes), lanes))

        def vectors(line: Value = line, columns: Span = columns) -> Iterator[tuple[Value, Value]]:
            """Loop along the axis, giving values and their places."""
            if not in_rows:
                for i in k.range(0, size):
                    yield columns.load(line + i * inner * item, dtype), i.to(INT32)
                return
            for span in k.spans(size):
                places = k.vector(range(lanes), INT32) + span.index.to(INT32)
                yield span.load(line, dtype, neutral), span.fill_masked(places, nowhere)

        best = k.variable(k.constant(neutral, dtype, lanes))
        for values, _ in vectors():
            best.value = rule.combine(best.value, values)
        extreme = k.reduce_lanes(best.value, rule.combine) if in_rows else best.value
        place = k.variable(k.constant(nowhere, INT32, lanes))
        for values, places in vectors():
            wins = values.equals(extreme) | values.differs(values)
            place.value = choose(place.value, where(wins, places, nowhere))
        if in_rows:
            k.store(out, k.reduce_lanes(place.value, choose).lane(0).to(INT64), offset=task * 8)
        else:
            columns.store(out + outer * inner * 8, place.value.to(INT64))


@kernel
def cumulative_sum(
    k: Code, x: Int, out: Int, size: Int, inner: Int, exclusive: Int, reverse: Int, *, dtype: DType
) -> None:
    """CumSum. A task is (outer, inner)."""
    for task in k.tasks():
        first, total = task // inner * size * inner + task % inner, k.variable(k.constant(0, dtype))
        for i in k.range(0, size):
            offset = (first + where(reverse.equals(0), i, size - 1 - i) * inner) * dtype.itemsize
            before = total.value
            total.value = before + k.load(x, dtype, offset=offset)
            k.store(out, where(exclusive.equals(0), total.value, before), offset=offset)
