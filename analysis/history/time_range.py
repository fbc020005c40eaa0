"""A range of wall-clock time, as `--since` and `--until` give it."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime
from datetime import time as time_of_day
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CaptureError, ConfigurationError
from ...pipe.model import Batch
from ...pipe.model.inferences import select

FORMS = "a time such as 2026-12-25T13:30 or 13:30, Unix seconds, or an age such as 15m"

_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_AGE_PART = re.compile(r"(\d{1,9}(?:\.\d+)?) *(min|[smhdw]) *")
_LATEST_NS = 2**63 - 1


@dataclass(frozen=True, slots=True)
class TimeRange:
    """The inferences that began from `since_ns` up to, but not at, `until_ns`, in Unix time."""

    since_ns: int = 0
    until_ns: int = _LATEST_NS

    @classmethod
    def parse(cls, since: str | None, until: str | None) -> "TimeRange | None":
        """Parse the two options; None if neither is given. A time without a zone is local."""
        if since is None and until is None:
            return None
        found = cls(
            0 if since is None else _unix_ns(since),
            _LATEST_NS if until is None else _unix_ns(until),
        )
        if found.since_ns >= found.until_ns:
            raise ConfigurationError("--since must be earlier than --until")
        return found

    def as_query(self) -> dict[str, str]:
        """Return `since` and `until` as text that `parse` reads the same on any machine."""
        ends = {"since": self.since_ns, "until": self.until_ns}
        return {name: f"{ns // 10**9:09}.{ns % 10**9:09}" for name, ns in ends.items()}

    def holds(self, unix_ns: Any) -> NDArray[np.bool_]:
        """Return a mask of the times that lie in the range."""
        return np.asarray((unix_ns >= self.since_ns) & (unix_ns < self.until_ns))

    def of_batch(self, batch: Batch) -> Batch:
        """Return the batch with only the inferences in the range, and its losses if it has any."""
        if not batch.inference_count:
            inside = batch.anchor is not None and self.holds(batch.anchor.unix_ns)
            return batch if inside else replace(batch, dropped={}, telemetry_cpu_ns=None)
        if batch.anchor is None:
            raise CaptureError("--since and --until need times of day, and this capture has none")
        masks = [self.holds(runs.start_ns + batch.anchor.offset_ns) for runs in batch.inferences]
        if all(mask.all() for mask in masks):
            return batch
        pairs = zip(batch.inferences, masks, strict=True)
        if kept := tuple(select(runs, np.flatnonzero(mask)) for runs, mask in pairs if mask.any()):
            return replace(batch, inferences=kept)
        return replace(batch, inferences=(), dropped={}, telemetry_cpu_ns=None)


def _unix_ns(text: str) -> int:
    text = text.strip()
    age = text.lower().removeprefix("now").removeprefix("-").removesuffix("ago").strip()
    unix_ns = None
    if text and not _AGE_PART.sub("", age):
        seconds = sum(float(n) * _UNIT_SECONDS[unit] for n, unit in _AGE_PART.findall(age))
        unix_ns = time.time_ns() - round(seconds * 1e9)
    elif unix := re.fullmatch(r"@?(\d{9,10})(?:\.(\d{1,9}))?", text):
        unix_ns = int(unix[1] + (unix[2] or "").ljust(9, "0"))
    else:
        with suppress(ValueError, OverflowError, OSError):
            unix_ns = round(_moment(text).timestamp() * 1e6) * 1000
    if unix_ns is None:
        raise ConfigurationError(f"{text!r:.80} is not {FORMS}")
    return min(max(unix_ns, 0), _LATEST_NS)


def _moment(text: str) -> datetime:
    """Parse ISO 8601, a time of today, or a time as `explain` prints it, with its zone's name."""
    stamp, _, zone = text.rpartition(" ")
    if zone == "UTC":
        text = f"{stamp}Z"
    elif zone in time.tzname:
        text = stamp
    if re.match(r"\d\d?:", text):
        return datetime.combine(
            date.today(), time_of_day.fromisoformat(re.sub(r"^(?=\d:)", "0", text))
        )
    return datetime.fromisoformat(text)
