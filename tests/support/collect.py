"""Runs the real `layertap collect`."""

import contextlib
import subprocess
import sys


@contextlib.contextmanager
def collecting(*arguments, http="127.0.0.1:0", prefix=()):
    """The process once it is ready, with the `url` of its HTTP server."""
    command = [*prefix, sys.executable, "-m", "layertap", "collect", "--http", http, *arguments]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while "serving " not in (line := process.stderr.readline()):
                assert line, f"the collector ended: {said}"
                said += line
            process.url = line.split()[-1]
            yield process
        finally:
            process.kill()
