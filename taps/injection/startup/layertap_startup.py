"""Starts the taps under `layertap record -- opentelemetry-instrument ...`.

That command's `sitecustomize` hides ours, but it loads the entry point that lies beside this file.
"""

import runpy
from pathlib import Path


class Instrumentor:
    def instrument(self, **_: object) -> None:
        runpy.run_path(str(Path(__file__).with_name("sitecustomize.py")))["start_taps"]()
