"""Addresses, sockets, and who may be at the other end."""

from .address import Address, parse_addresses
from .trust import Tls, Trust

__all__ = ["Address", "Tls", "Trust", "parse_addresses"]
