"""layertap: a neural-network runtime that always knows what each layer cost."""

__version__ = "0.1.0"
