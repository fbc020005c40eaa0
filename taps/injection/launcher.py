"""Runs a command with the taps in its Python processes, and otherwise as a shell would."""

import ctypes
import os
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

STARTUP_FOLDER = Path(__file__).with_name("startup")

FORWARDED = (
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2,
    signal.SIGALRM, signal.SIGWINCH, signal.SIGTTIN, signal.SIGTTOU, signal.SIGABRT,
)  # fmt: skip
_STOPS = signal.SIGTTIN, signal.SIGTTOU
_PR_SET_PDEATHSIG = 1


def tapped_environment(settings: Mapping[str, str]) -> dict[str, str]:
    """This process's environment, with `settings`, and our `sitecustomize` first on the path."""
    path = [str(STARTUP_FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, **settings, "PYTHONPATH": os.pathsep.join(path)}


class _GroupWitness:
    """Tells a signal to the whole process group, such as Ctrl-C, from one to the launcher alone.

    The command has had the first kind already. The witness is an idle process of the group that
    blocks the signals, so the kernel lists those that reached it as pending.
    """

    def __init__(self) -> None:
        self._process = self._start()

    def saw(self, number: int) -> bool:
        if self._process is None:
            return False
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        pending = re.search(r"ShdPnd:\s*(\w+)", status)
        if not (pending and int(pending[1], 16) >> number - 1 & 1):
            return False
        # The next signal's handler may run between any two lines, and must find a living witness.
        used, self._process = self._process, self._start()
        used.kill()
        used.communicate()
        return True

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()

    @staticmethod
    def _start() -> "subprocess.Popen[bytes] | None":
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
        try:
            nowhere = subprocess.DEVNULL
            return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)
        except OSError:
            return None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def run(command: Sequence[str], environ: Mapping[str, str]) -> int:
    """Run a command to its end, and return its status: below 0 for a signal.

    It has this process's descriptors and group, gets the signals that are sent to this process,
    and is killed if this process is.
    """
    witness, early = _GroupWitness(), []
    child: subprocess.Popen[bytes] | None = None
    prctl = ctypes.CDLL(None).prctl

    def forward(number: int, _: object) -> None:
        if child is None:
            early.append(number)
        elif not witness.saw(number):
            child.send_signal(number)
        elif number in _STOPS:  # the terminal has stopped a background job
            os.kill(os.getpid(), signal.SIGSTOP)

    caught = [number for number in FORWARDED if signal.getsignal(number) is not signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in caught}
    try:
        child = subprocess.Popen(
            command, env=environ, close_fds=False,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL)),
        )  # fmt: skip
        for number in early:
            child.send_signal(number)
        return child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        witness.close()


def exit_like(status: int) -> NoReturn:
    """End this process as the command ended: with its status, or by its signal."""
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)
