"""layertap's own encoding of whole batches, used only between two layertap ends."""
