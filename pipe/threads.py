"""The class of layertap's background threads."""

import threading
from collections.abc import Callable


class BackgroundThread(threading.Thread):
    """A daemon thread that also ends quietly if gevent has patched `threading` since its start."""

    def __init__(self, target: Callable[[], object], name: str) -> None:
        super().__init__(target=target, name=name, daemon=True)

    def run(self) -> None:
        try:
            super().run()
        finally:
            # gevent gives the thread a new ident, under which Python expects to find it at its end.
            threading.current_thread()
