"""How names and quantities are written for people."""

from collections.abc import Sequence

UNMEASURED = "-"


def printable(text: str) -> str:
    """`text` on one line, with control characters spelt out as Python would."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def duration(ns: float | None) -> str:
    """A time to three figures, in the unit that suits it."""
    if ns is None:
        return UNMEASURED
    for unit, size in (("h", 3600e9), ("min", 60e9), ("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if (value := abs(ns) / size) >= 0.9995:
            decimals = 0 if value >= 99.95 else 1 if value >= 9.995 else 2
            return f"{ns / size:.{decimals}f} {unit}"
    return f"{ns:.0f} ns"


def counted(count: int, noun: str) -> str:
    """`1 layer`, `2,000 layers`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def size_text(shape: Sequence[int]) -> str:
    """A shape such as `1x3x224x224`."""
    return "x".join(map(str, shape)) or "scalar"
