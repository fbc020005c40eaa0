"""layertap's own encoding of whole batches, used only between two layertap ends."""

from .batches import VERSION, CompactReader, CompactWriter, split

__all__ = ["VERSION", "CompactReader", "CompactWriter", "split"]
