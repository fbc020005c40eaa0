"""What commands read: a model's inputs, a capture or a collector, options, and keys."""
