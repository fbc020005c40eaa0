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
from collections.abc import Callable, Iterable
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


class CompilerError(Exception):
    """The mechanism's native code could not be compiled."""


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
    # OpenVINO would report this import to its makers.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        package = f"{__name__.rsplit('.', 2)[0]}.{environment.TAPS[tap].package}"
        import_module(f"{package}.proof").prove(import_module(module))
        verdict = "", True
    except Exception as error:  # a full disk or a missing compiler says nothing about the build
        is_passing = isinstance(error, CompilerError) or getattr(error, "errno", None)
        verdict = one_line(error), not is_passing
    print(f"\n{_MARK}{json.dumps(verdict)}", flush=True)
    os._exit(0)  # a runtime's own shutdown is no part of the proof


def remembered(name: str, key: object, work_out: Callable[[], tuple[str, bool]]) -> str:
    """The text that the user's cache has for a key, or else `work_out`'s, kept if it is final.

    Of processes that start together, one works it out for all.
    """
    digest = hashlib.sha256(repr(key).encode()).hexdigest()
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = os.environ.get(FOLDER_VARIABLE) or Path(cache, "layertap", "proofs")
    path = Path(folder, f"{name}-{digest[:24]}.json")
    with ExitStack() as stack:
        kept = None
        with suppress(OSError, ValueError):  # without a cache, each process has to work it out
            path.parent.mkdir(parents=True, exist_ok=True)
            kept = stack.enter_context(path.open("a+"))
            fcntl.lockf(kept, fcntl.LOCK_EX)
            kept.seek(0)
            if isinstance(text := json.loads(kept.read()), str):
                return text
        text, is_final = work_out()
        if kept is not None and is_final:
            with suppress(OSError):
                kept.truncate(0)
                os.write(kept.fileno(), json.dumps(text).encode())
        return text


def child_environment() -> dict[str, str]:
    """The environment for a child of ours, which is not tapped and reports to nobody."""
    kept = FOLDER_VARIABLE, environment.PYTHON_VARIABLE
    environ = {
        name: value
        for name, value in os.environ.items()
        if name in kept or not name.startswith(("LAYERTAP_", "OTEL_", "INTEL_LIBITT"))
    }
    return environ | {environment.TAPS_VARIABLE: "off", "ORT_DISABLE_TELEMETRY": "1"}


def _verdict(tap: str, module: str, version: str, files: Iterable[Path]) -> str:
    """Why the proof failed, or ""."""
    ours = Path(__file__).parents[1] / environment.TAPS[tap].package
    stats = [(str(x), x.stat().st_size, x.stat().st_mtime_ns) for x in (*files, *ours.glob("*.py"))]
    key = module, version, sys.version, sorted(stats)
    return remembered(tap, key, lambda: _run_child(tap, module))


def _run_child(tap: str, module: str) -> tuple[str, bool]:
    """Why the proof failed, or "", and whether another try would end the same way."""
    if not Path(sys.executable or "").name.startswith("python") or hasattr(sys, "frozen"):
        return "this program embeds Python, and has no interpreter to run it with", False
    startup = Path(__file__).with_name("startup") / "sitecustomize.py"
    arguments = json.dumps([str(startup), list(map(str, sys.path)), tap, module])
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _CHILD, arguments], stdin=subprocess.DEVNULL,
            capture_output=True, env=child_environment(), timeout=TIMEOUT_S,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        return getattr(error, "strerror", None) or f"it took over {TIMEOUT_S} s", False
    _, found, rest = done.stdout.decode(errors="replace").rpartition(_MARK)
    if found:
        failure, is_final = json.loads(rest.splitlines()[0])
        return failure, is_final
    crashes = signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE
    if -done.returncode in crashes:
        return f"it crashed with {signal.Signals(-done.returncode).name}", True
    return f"it ended with status {done.returncode}", False
