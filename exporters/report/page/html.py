"""Puts a page's data, its styles and its scripts into one HTML file that needs no network."""

import base64
import hashlib
import json
from importlib.resources import files
from string import Template
from typing import Any

_SCRIPTS = (
    "chart.umd.min", "format", "address", "samples", "selection", "lines", "inferences", "charts",
    "latency", "sizes", "timelines", "roofline", "flame", "columns", "table", "findings",
    "provenance", "live", "page",
)  # fmt: skip


def render_html(data: dict[str, Any], title: str) -> bytes:
    """Render a page's data as one HTML file. With a `collector` in it, the page polls for more."""
    live = "collector" in data
    style, script = _asset("page.css"), ";\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; style-src {_csp_hash(style)}; script-src {_csp_hash(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'" + "; connect-src 'self'" * live
    )
    # Users' text reaches the page only here, and with no "<" it cannot end the element.
    text = json.dumps({"title": title, "data": data}, separators=(",", ":")).replace("<", r"\u003c")
    parts = {"policy": policy, "style": style, "script": script, "data": text}
    return Template(_asset("page.html")).substitute(parts).encode()


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _csp_hash(text: str) -> str:
    """The Content-Security-Policy source that allows this inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
