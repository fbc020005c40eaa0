"""The log format of the command line."""

import logging

from ...text import printable


class PrintableFormatter(logging.Formatter):
    """Escapes control characters in log messages.

    Messages quote names from model files and peers, which must not act on a terminal.
    """

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))
