"""Comparisons, `min`, `max` and `range` for sizes, with fewer guards than the built-ins need.

Given plain numbers, each does what its built-in does.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .size import Size
from .symbols import Op


def is_symbolic(sizes: Iterable[object]) -> bool:
    """Whether any of the sizes depends on a symbol."""
    return Size in map(type, sizes)


def example(size: Any) -> int:
    """The size in the shapes that the plan is made from, for a choice that is right either way."""
    found: int = size.example if type(size) is Size else size
    return found


def same(left: Any, right: Any) -> bool:
    """Whether two sizes are equal, for an optional shortcut.

    A symbolic size never counts as equal to a number, since that guard would admit only one shape.
    """
    if type(left) is not Size and type(right) is not Size:
        return bool(left == right)
    return type(left) is type(right) and left.example == right.example and left == right


def is_below(size: Any, limit: Any, slack: int = 2) -> bool:
    """Whether `size < limit` in the example, for a choice that affects only speed.

    The guard is loose: the plan keeps the answer until it is wrong by a factor of `slack`.
    """
    if example(size) < example(limit):
        return bool(size < slack * limit)
    return bool(slack * size < limit)


def stays_below(size: Any, limit: Any) -> bool:
    """Like `is_below`, where False is safe at any size. So only True records a guard."""
    return example(size) < example(limit) and is_below(size, limit)


def require(holds: bool) -> None:
    """Assert a comparison of sizes, which is made only so that it records its guard."""
    assert holds


def smaller(left: Any, right: Any) -> int:
    """`min` without a guard."""
    return _extreme(Op.MINIMUM, left, right)


def larger(left: Any, right: Any) -> int:
    """`max` without a guard."""
    return _extreme(Op.MAXIMUM, left, right)


def _extreme(op: Op, left: Any, right: Any) -> int:
    size = left if type(left) is Size else right
    if type(size) is Size:
        return size.symbols.extreme(op, left, right)  # type: ignore[no-any-return]
    return (min if op is Op.MINIMUM else max)(left, right)  # type: ignore[no-any-return]


@dataclass(frozen=True, slots=True)
class Indices:
    """A `range` whose ends may be symbolic. `length` gives the length of either."""

    start: int
    count: int
    step: int = 1

    @property
    def stop(self) -> int:
        return self.start + self.count * self.step

    def __bool__(self) -> bool:
        return bool(self.count)


def indices(start: int, stop: int, step: int = 1) -> Indices:
    """`range(start, stop, step)`."""
    count = -((start - stop) // step)
    return Indices(start, count if count >= 0 else 0, step)


def length(kept: Indices | range) -> int:
    return len(kept) if isinstance(kept, range) else kept.count


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape to which all of them broadcast. Raises ValueError if there is none."""
    result = [*max([(), *shapes], key=len)]
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            so_far = result[axis]
            if size is so_far or same(size, 1):
                continue
            if same(so_far, 1) or (size != so_far and so_far == 1):
                result[axis] = size
            elif size != so_far and size != 1:
                raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    if any(size < 0 for size in result):
        raise ValueError(f"a shape cannot be {tuple(result)}")
    return tuple(result)
