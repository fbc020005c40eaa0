"""Turns an optimised graph into plans, caches them, and describes them to `pipe`."""
