"""Keeps users' text from acting on a terminal."""

import logging

from ...text import printable


class PrintableFormatter(logging.Formatter):
    """Log messages quote names that came from model files and from peers."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))
