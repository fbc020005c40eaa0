"""The tuning file: what each configuration cost on one device and driver."""

import contextlib
import fcntl
import hashlib
import itertools
import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import platformdirs

from ..devices import Device
from ..options import TuningLevel
from ..tiles import Config, Problem
from .file_format import (
    ArmFileError,
    checked_field,
    error_text,
    read_versioned_json,
    write_versioned_json,
)

log = logging.getLogger(__name__)

_KERNELS = "4014e7af3271c956"
"""Names the family of kernels that can run a file's configurations.

Changing it sets every user's results aside, so it stays for as long as they all still run.
"""


class TuningIdentity(NamedTuple):
    """The device, driver and family of kernels for which tuning results are valid."""

    device: str
    driver: str
    kernels: str

    @classmethod
    def of(cls, device: Device) -> Self:
        return cls(device.name, device.driver, _KERNELS)

    @property
    def default_path(self) -> Path:
        """The default tuning file, in the user's cache folder.

        Each identity has its own, so that machines and versions can share a home folder.
        """
        name = re.sub(r"[^a-z0-9]+", "-", self.device.lower())[:60]
        digest = hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:8]
        return platformdirs.user_cache_path("layertap") / "tuning" / f"{name}-{digest}.json"


@dataclass(frozen=True)
class TuningResult:
    """The tuning result of one product: the time of every correct candidate.

    The slower ones are kept for the heuristics to learn from.
    """

    level: TuningLevel
    times_ns: Mapping[Config, int]

    @property
    def best(self) -> Config:
        return min(self.times_ns, key=self.times_ns.__getitem__)


TuningResults = dict[Problem, TuningResult]


def read_tuning(path: Path) -> tuple[TuningIdentity, TuningResults]:
    """Parse a tuning file. Raises OSError, or ValueError with the reason."""
    document = read_versioned_json(path, "tuning")
    identity = TuningIdentity(
        *(checked_field(document, name, str) for name in TuningIdentity._fields)
    )
    return identity, dict(map(_parse_result, checked_field(document, "results", list)))


def _parse_result(record: Any) -> tuple[Problem, TuningResult]:
    # The first release had no float16, and wrote no `half`.
    record = Problem._field_defaults | record if isinstance(record, dict) else record
    problem = Problem(*(checked_field(record, name, int) for name in Problem._fields))
    if not (0 < problem.flops < 2**63 and problem.tensor < 2 and problem.half < 2):
        raise ValueError("a result is for no possible product")
    listed = checked_field(record, "times_ns", dict)
    times_ns = {Config.parse(config): checked_field(listed, config, int) for config in listed}
    if not times_ns or not all(times_ns.values()):
        raise ValueError("a result has no time")
    return problem, TuningResult(TuningLevel(checked_field(record, "level", str)[:80]), times_ns)


class TuningFile:
    """Loads and saves the results in one tuning file. Several processes may save at once."""

    def __init__(self, path: Path, identity: TuningIdentity) -> None:
        self.path, self._identity = path, identity

    def load(self) -> TuningResults:
        """Return the file's results, or none, with a warning, if it is stale or damaged."""
        try:
            return self._read()
        except ArmFileError:
            raise
        except (OSError, ValueError) as error:
            log.warning("the tuning file %s is set aside: %s", self.path, error_text(error))
            return {}

    def save(self, new: TuningResults) -> None:
        """Merge results into the file. Raises OSError.

        A stale or damaged file is first renamed, so that nothing is lost.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(self.path.parent):
            try:
                results = self._read()
            except ValueError as error:
                names = (Path(f"{self.path}.set-aside-{n}") for n in itertools.count(1))
                kept = self.path.rename(next(name for name in names if not name.exists()))
                log.warning("the tuning file is now %s: %s", kept, error)
                results = {}
            for problem, result in new.items():
                if problem not in results or result.level.covers(results[problem].level):
                    results[problem] = result
            records = [_result_to_json(problem, results[problem]) for problem in sorted(results)]
            write_versioned_json(
                self.path, "tuning", {**self._identity._asdict(), "results": records}
            )

    def _read(self) -> TuningResults:
        try:
            found, results = read_tuning(self.path)
        except FileNotFoundError:
            return {}
        for what, theirs, ours in zip(TuningIdentity._fields, found, self._identity, strict=True):
            if theirs != ours:
                raise ValueError(f"it is stale: made for the {what} {theirs[:80]!r}, not {ours!r}")
        return results


def _result_to_json(problem: Problem, result: TuningResult) -> dict[str, Any]:
    ranked = sorted(result.times_ns.items(), key=lambda pair: pair[1])
    times_ns = {str(config): time_ns for config, time_ns in ranked}
    return {**problem._asdict(), "level": result.level, "times_ns": times_ns}


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold an exclusive lock on a folder. A lock on the file would not survive its replacement."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS cannot; a race then loses results, not the file
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # a child forked meanwhile shares the lock
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
