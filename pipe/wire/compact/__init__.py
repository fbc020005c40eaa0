"""layertap's own encoding of whole batches, used between two layertap ends and in captures.

`writer` turns a batch into messages, and `reader` turns them back. A message is a declaration
(`declarations`) or a batch (`layout`), whose inferences are `tables`. `splitting` bounds its size.
"""

from .layout import VERSION
from .reader import Reader, UndeclaredError
from .splitting import split
from .writer import Encoded, Writer

__all__ = ["VERSION", "Encoded", "Reader", "UndeclaredError", "Writer", "split"]
