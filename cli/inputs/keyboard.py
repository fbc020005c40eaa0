"""Reads single keys from the terminal."""

import contextlib
import os
import re
import select
import signal
import sys
import termios
import tty
from collections.abc import Callable, Iterator

_KEY = re.compile(r"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)
_ARROWS = {"A": "up", "B": "down", "C": "open", "D": "back", "H": "home", "F": "end"}
_NAMES = {
    **{f"\x1b{lead}{code}": name for lead in "[O" for code, name in _ARROWS.items()},
    "\x1b[1~": "home", "\x1b[4~": "end", "\x1b[5~": "page up", "\x1b[6~": "page down",
    "k": "up", "j": "down", "l": "open", "h": "back", "g": "home", "G": "end",
    "\n": "open", "\r": "open", "\x1b": "back", "\x7f": "back", "\x04": "q",
}  # fmt: skip


@contextlib.contextmanager
def keyboard() -> Iterator[Callable[[float], list[str]]]:
    """Yield a function that waits up to some seconds for key presses, and returns their names.

    The terminal's settings are restored afterwards, also after Ctrl-C or SIGTERM.
    """
    descriptor = sys.stdin.fileno()

    def read(seconds: float) -> list[str]:
        if not select.select([descriptor], [], [], seconds)[0]:
            return []
        typed = os.read(descriptor, 1024).decode(errors="ignore") or "q"
        return [_NAMES.get(key, key) for key in _KEY.findall(typed)]

    settings = termios.tcgetattr(descriptor)
    stops = signal.SIGINT, signal.SIGTERM
    handlers = {stop: signal.signal(stop, signal.default_int_handler) for stop in stops}
    try:
        tty.setcbreak(descriptor)
        with contextlib.suppress(KeyboardInterrupt):
            yield read
    finally:
        termios.tcsetattr(descriptor, termios.TCSADRAIN, settings)
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
