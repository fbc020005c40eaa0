"""Proves in a child process that a tap's private mechanism works on the installed build.

A mechanism that does not fit a build may crash, so it is first tried where that does no harm. The
verdict is kept in the user's cache, under a key that changes with any file that it depends on.
"""

import fcntl
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path

from ...errors import one_line
from . import environment

FOLDER_VARIABLE = "LAYERTAP_PROOFS"
TIMEOUT_S = 120
_MARK = "layertap-verdict "
_CHILD = """
import json, runpy, sys
startup, sys.path[:], *arguments = json.loads(sys.argv[1])
runpy.run_path(startup)["import_layertap"]("taps.injection.proofs").prove_here(*arguments)
"""


class ProofError(Exception):
    """The mechanism ran, but did not give what it should."""


def require(holds: object, otherwise: str) -> None:
    """One check of a proof."""
    if not holds:
        raise ProofError(otherwise)


def why_unproved(
    tap: str, module: str, version: str, known: tuple[tuple[int, int], int], files: Iterable[Path]
) -> str | None:
    """Why a tap must not time layers on this build; None if it may. The launcher is told.

    `known` has the first version with the mechanism, and the last major version that was tried.
    `files` are those of the runtime that the mechanism depends on.
    """
    numbers, (first, last_major) = re.match(r"(\d+)\.(\d+)", version), known
    if numbers is None or int(numbers[1]) > last_major:
        reason: str | None = f"{tap} {version} is newer than any that this tap knows"
    elif (int(numbers[1]), int(numbers[2])) < first:
        reason = f"timing layers needs {tap} {first[0]}.{first[1]}, and this is {version}"
    elif failure := _verdict(tap, module, version, files):
        reason = f"{tap} {version} failed the tap's proof: {failure}"
    else:
        reason = None
    if reason:
        environment.tell_launcher(f"only whole calls were timed: {reason}")
    return reason


def prove_here(tap: str, module: str) -> None:
    """Run a tap's proof in this process, and print the verdict. The child process calls this."""
    try:
        package = f"{__name__.rsplit('.', 2)[0]}.{environment.TAPS[tap].package}"
        import_module(f"{package}.proof").prove(import_module(module))
        failure = ""
    except Exception as error:
        failure = one_line(error)
    print(f"\n{_MARK}{json.dumps(failure)}", flush=True)
    os._exit(0)  # a runtime's own shutdown is no part of the proof


def _verdict(tap: str, module: str, version: str, files: Iterable[Path]) -> str:
    """Why the proof failed, or "". Of processes that start together, one runs it for all."""
    ours = Path(__file__).parents[1] / environment.TAPS[tap].package
    stats = [(str(x), x.stat().st_size, x.stat().st_mtime_ns) for x in (*files, *ours.glob("*.py"))]
    key = hashlib.sha256(repr((module, version, sys.version, sorted(stats))).encode()).hexdigest()
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = os.environ.get(FOLDER_VARIABLE) or Path(cache, "layertap", "proofs")
    path = Path(folder, f"{tap}-{key[:24]}.json")
    with ExitStack() as stack:
        kept = None
        with suppress(OSError, ValueError):  # without a cache, each process has to prove it
            path.parent.mkdir(parents=True, exist_ok=True)
            kept = stack.enter_context(path.open("a+"))
            fcntl.lockf(kept, fcntl.LOCK_EX)
            kept.seek(0)
            if isinstance(failure := json.loads(kept.read()), str):
                return failure
        failure, is_final = _run_child(tap, module)
        if kept is not None and is_final:
            with suppress(OSError):
                kept.truncate(0)
                os.write(kept.fileno(), json.dumps(failure).encode())
        return failure


def _run_child(tap: str, module: str) -> tuple[str, bool]:
    """Why the proof failed, or "", and whether another try would end the same way."""
    if not Path(sys.executable or "").name.startswith("python") or hasattr(sys, "frozen"):
        return "this program embeds Python, and has no interpreter to run it with", False
    startup = Path(__file__).with_name("startup") / "sitecustomize.py"
    arguments = json.dumps([str(startup), list(map(str, sys.path)), tap, module])
    environ = {k: v for k, v in os.environ.items() if not k.startswith(("LAYERTAP_", "OTEL_"))}
    environ.pop("PYTHONPATH", None)
    environ |= {environment.TAPS_VARIABLE: "off", "ORT_DISABLE_TELEMETRY": "1"}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _CHILD, arguments], stdin=subprocess.DEVNULL,
            capture_output=True, env=environ, timeout=TIMEOUT_S,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        return getattr(error, "strerror", None) or f"it took over {TIMEOUT_S} s", False
    _, found, rest = done.stdout.decode(errors="replace").rpartition(_MARK)
    if found:
        failure = str(json.loads(rest.splitlines()[0]))
        return failure, not failure.startswith("[Errno")
    crashes = signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE
    if -done.returncode in crashes:
        return f"it crashed with {signal.Signals(-done.returncode).name}", True
    return f"it ended with status {done.returncode}", False
