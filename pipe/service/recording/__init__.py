"""From an inference to a batch: the recorder writes the ring, and the pump empties it."""
