"""Runs and records a call like the one before it in native code, from entry to return.

Python's checks and record cost more than a small network's layers. So once a plan that is a single
native stage has run, the handle offers each further call to a built-in function made for it. That
function declines whatever is unusual, and the call then takes the ordinary way.
"""

from .binding import RepeatedCall, load_native_code

__all__ = ["RepeatedCall", "load_native_code"]
