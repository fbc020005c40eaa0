"""Chooses the content type of a scrape, by Prometheus's rules of content negotiation.

prometheus_client's `choose_encoder` is not a substitute. It ignores q-weights, even `q=0`, and
echoes versions and escaping schemes that our exposition does not write.
"""

import re

TEXT, OPENMETRICS = "text/plain", "application/openmetrics-text"

_VERSIONS = {TEXT: ("0.0.4", "1.0.0"), OPENMETRICS: ("1.0.0", "0.0.1")}
"""The default first. What we write is valid in each."""
_SCHEMES = ("underscores", "allow-utf8", "values")
"""Those that leave our names as they are. `dots` would double their underscores."""


def negotiate(accept: str) -> str:
    """The content type that an Accept header ranks highest; the text format in a tie."""
    ranked = [(0.0, True, _content_type(TEXT, _VERSIONS[TEXT][0], None))]
    for offer in re.sub(r'[\s"]', "", accept.lower()).split(","):
        media, *rest = offer.split(";")
        media = TEXT if media in ("*/*", "text/*") else media
        parameters = dict(parameter.partition("=")[::2] for parameter in rest)
        weight = parameters.get("q", "1")
        if media not in _VERSIONS or not re.fullmatch(r"[01](\.[0-9]*)?", weight):
            continue
        version = parameters.get("version", _VERSIONS[media][0])
        if version in _VERSIONS[media]:
            content_type = _content_type(media, version, parameters.get("escaping"))
            ranked.append((float(weight), media == TEXT, content_type))
    return max(ranked, key=lambda entry: entry[:2])[2]


def _content_type(media: str, version: str, escaping: str | None) -> str:
    plain = f"{media}; version={version}; charset=utf-8"
    # OpenMetrics itself allows no further parameter, so only a scraper that names one gets it.
    if version != "1.0.0" or (media == OPENMETRICS and escaping is None):
        return plain
    return f"{plain}; escaping={escaping if escaping in _SCHEMES else _SCHEMES[0]}"
