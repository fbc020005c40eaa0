"""Which layer, on which backend, since when, and why: a bounded history and what it shows."""
