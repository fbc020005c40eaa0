"""Writes readings in Prometheus's text format, or as OpenMetrics with exemplars.

prometheus_client's writer escapes and sorts every label of every sample at each scrape, holding
the GIL. This one keeps each series' text and formats only the numbers.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ..metrics.catalogue import Family, Kind
from ..metrics.table import Exemplar, Labels, Reading
from ..metrics.totals import Totals
from .layout import SAMPLES, UNITS, family_name, label_names, labels_of, sample_values
from .negotiation import OPENMETRICS, negotiate

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Exposition:
    """Renders the totals for scrapes, caching each metric's text between them.

    Thread-safe: a cache entry is replaced whole, never changed.
    """

    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self._templates: dict[Family, tuple[Iterable[Labels], bytes]] = {}

    def scrape(self, accept: str) -> tuple[str, bytes]:
        """The content type and the body that answer an Accept header."""
        content_type = negotiate(accept)
        return content_type, self.render(openmetrics=content_type.startswith(OPENMETRICS))

    def render(self, openmetrics: bool = False) -> bytes:
        parts = []
        for reading in self._totals.read():
            parts.append(_header(reading.family, openmetrics))
            parts.append(self._template(reading) % tuple(_numbers(reading, openmetrics)))
        if openmetrics:
            parts.append(b"# EOF\n")
        return b"".join(parts)

    def _template(self, reading: Reading) -> bytes:
        """A metric's lines with a placeholder for each number."""
        labels, template = self._templates.get(reading.family, (None, b""))
        if labels != reading.labels:
            lines = (line.replace("%", "%%") + " %b\n" for line in _series(reading))
            template = "".join(lines).encode()
            self._templates[reading.family] = reading.labels, template
        return template


def _header(family: Family, openmetrics: bool) -> bytes:
    name = family_name(family)
    if family.kind is Kind.COUNTER and not openmetrics:
        name += "_total"
    header = f"# TYPE {name} {family.kind.value}\n"
    if openmetrics and family.unit in UNITS:
        header += f"# UNIT {name} {UNITS[family.unit]}\n"
    return f"{header}# HELP {name} {family.description}\n".encode()


def _series(reading: Reading) -> Iterator[str]:
    """The name and labels of every sample, in the order of `_numbers`."""
    name, kind = family_name(reading.family), reading.family.kind
    names = label_names(reading.family)
    for values in reading.labels:
        pairs = labels_of(names, values).items()
        labels = ",".join(f'{key}="{value.translate(_ESCAPES)}"' for key, value in pairs)
        for suffix, bound in SAMPLES[kind]:
            inside = f'{labels},le="{bound}"' if bound else labels
            yield f"{name}{suffix}{{{inside}}}" if inside else name + suffix


def _numbers(reading: Reading, exemplars: bool) -> list[bytes]:
    """The formatted value of every sample, with exemplars appended if they are asked for."""
    if (width := len(SAMPLES[reading.family.kind])) == 1:
        return _format(reading.values[:, 0])
    values = sample_values(reading)
    values[:, -1] = 0  # without the sums, all are integers, which format faster
    numbers = _format(values.ravel())
    numbers[width - 1 :: width] = _format(reading.values[:, 0])
    if exemplars:
        for (row, bucket), exemplar in reading.exemplars.items():
            numbers[row * width + bucket] += _exemplar(exemplar)
    return numbers


def _format(values: NDArray[np.float64]) -> list[bytes]:
    """Format numbers as Prometheus spells them, in one `%` operation for speed."""
    if (np.abs(values) < 2**63).all() and (values == np.floor(values)).all():
        return (b"%d " * len(values) % tuple(values.astype(np.int64).tolist())).split()
    text = b" %a" * len(values) % tuple(values.tolist())
    return text.replace(b" inf", b" +inf").replace(b"inf", b"Inf").replace(b"nan", b"NaN").split()


def _exemplar(exemplar: Exemplar) -> bytes:
    labels = f'trace_id="{exemplar.trace_id.hex()}",span_id="{exemplar.span_id.hex()}"'
    return f" # {{{labels}}} {exemplar.seconds!r} {exemplar.unix_ns / 1e9:.3f}".encode()
