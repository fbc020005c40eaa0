"""Puts a report, its styles and its scripts into one HTML file that needs no network."""

import base64
import hashlib
import json
from importlib.resources import files
from string import Template
from typing import Any

_SCRIPTS = ("chart.umd.min.js", "format.js", "charts.js", "layers.js", "page.js")


def render_html(report: dict[str, Any], title: str, live: bool = False) -> bytes:
    """Render a report as one HTML page. A `live` page polls its server for updates."""
    style, script = _asset("page.css"), ";\n".join(map(_asset, _SCRIPTS))
    policy = (
        f"default-src 'none'; style-src {_csp_hash(style)}; script-src {_csp_hash(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'" + "; connect-src 'self'" * live
    )
    # Users' text reaches the page only here, and with no "<" it cannot end the element.
    data = json.dumps({"title": title, "live": live, "report": report}, separators=(",", ":"))
    parts = {"policy": policy, "style": style, "script": script}
    return (
        Template(_asset("page.html")).substitute(parts, data=data.replace("<", r"\u003c")).encode()
    )


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _csp_hash(text: str) -> str:
    """The Content-Security-Policy source that allows this inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
