"""Keeps users' text from acting on a terminal."""

import logging


def printable(text: str) -> str:
    """`text` on one line, with control characters spelt out as Python would."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class PrintableFormatter(logging.Formatter):
    """Log messages quote names that came from model files and from peers."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))
