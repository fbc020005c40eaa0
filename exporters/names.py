"""Makes names and shapes, from a model file or a peer, fit for any telemetry format."""

import hashlib

MAX_CHARACTERS = 500


def exportable(name: str) -> str:
    """`name` as valid Unicode of bounded length. Long names that differ stay different."""
    encoded = name.encode(errors="backslashreplace")  # file names may hold lone surrogates
    text = encoded.decode()
    if len(text) <= MAX_CHARACTERS:
        return text
    suffix = "…" + hashlib.blake2s(encoded, digest_size=4).hexdigest()
    return text[: MAX_CHARACTERS - len(suffix)] + suffix
