"""Addresses, sockets and access control, for both the service and the collector."""

from .address import Address, parse_addresses
from .trust import Tls, Trust

__all__ = ["Address", "Tls", "Trust", "parse_addresses"]
