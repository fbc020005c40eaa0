"""Version 1 of the compact encoding, which is frozen: for older peers and older captures.

It has no facts, calls or symbols, and its structure travels in timeline messages.
"""

from .batches import Reader, Writer

__all__ = ["Reader", "Writer"]
