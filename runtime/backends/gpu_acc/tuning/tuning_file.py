"""The tuning file: what each configuration cost on one device, driver and kernel source."""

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
from ..programs import source_hash
from ..tiles import Config, Problem
from .file_format import ArmFileError, member, read_document, reason, write_document

log = logging.getLogger(__name__)


class Identity(NamedTuple):
    """Times hold only while all three stay the same."""

    device: str
    driver: str
    kernels: str

    @classmethod
    def of(cls, device: Device) -> Self:
        files = "prelude", "product", "gemm_scalar", "gemm_tensor", "gemm", "split_k"
        return cls(device.name, device.driver, source_hash(*files))

    @property
    def default_path(self) -> Path:
        """A file for each identity, so that machines and versions can share a home folder."""
        name = re.sub(r"[^a-z0-9]+", "-", self.device.lower())[:60]
        digest = hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:8]
        return platformdirs.user_cache_path("layertap") / "tuning" / f"{name}-{digest}.json"


@dataclass(frozen=True)
class Result:
    """The candidates that were right. All are kept, for the heuristics to learn from."""

    level: TuningLevel
    times_ns: Mapping[Config, int]

    @property
    def best(self) -> Config:
        return min(self.times_ns, key=self.times_ns.__getitem__)


Results = dict[Problem, Result]


def read_tuning(path: Path) -> tuple[Identity, Results]:
    """Raises OSError, or ValueError with the reason."""
    document = read_document(path, "tuning")
    identity = Identity(*(member(document, name, str) for name in Identity._fields))
    return identity, dict(map(_entry, member(document, "results", list)))


def _entry(record: Any) -> tuple[Problem, Result]:
    problem = Problem(*(member(record, name, int) for name in Problem._fields))
    if not (0 < problem.flops < 2**63 and problem.tensor < 2):
        raise ValueError("a result is for no possible product")
    listed = member(record, "times_ns", dict)
    times_ns = {Config.parse(config): member(listed, config, int) for config in listed}
    if not times_ns or not all(times_ns.values()):
        raise ValueError("a result has no time")
    return problem, Result(TuningLevel(member(record, "level", str)[:80]), times_ns)


class TuningFile:
    """One path. Several processes may tune into it at once."""

    def __init__(self, path: Path, identity: Identity) -> None:
        self.path, self._identity = path, identity

    def load(self) -> Results:
        """What the file holds; nothing, with a warning, if it is stale or damaged."""
        try:
            return self._read()
        except ArmFileError:
            raise
        except (OSError, ValueError) as error:
            log.warning("the tuning file %s is set aside: %s", self.path, reason(error))
            return {}

    def save(self, new: Results) -> None:
        """Add results. A file that could not be used is kept under another name. Raises OSError."""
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
            records = [_record(problem, results[problem]) for problem in sorted(results)]
            write_document(self.path, "tuning", {**self._identity._asdict(), "results": records})

    def _read(self) -> Results:
        try:
            found, results = read_tuning(self.path)
        except FileNotFoundError:
            return {}
        for what, theirs, ours in zip(Identity._fields, found, self._identity, strict=True):
            if theirs != ours:
                raise ValueError(f"it is stale: made for the {what} {theirs[:80]!r}, not {ours!r}")
        return results


def _record(problem: Problem, result: Result) -> dict[str, Any]:
    ranked = sorted(result.times_ns.items(), key=lambda pair: pair[1])
    times_ns = {str(config): time_ns for config, time_ns in ranked}
    return {**problem._asdict(), "level": result.level, "times_ns": times_ns}


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The folder is locked because the file is replaced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS cannot; a race then loses results, not the file
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # a child forked meanwhile shares the lock
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
