"""The fixed parts of a compact batch, as `docs/reference/protocol.md` has them for good."""

import struct

VERSION = 2

HEADER = struct.Struct("<B4q4I")
"""Flags; the anchor's two times, the position and the telemetry's processor time; the bytes of the
JSON notes, and the numbers of counter samples, networks in flight and tables."""
LAST, HAS_ANCHOR, HAS_POSITION, HAS_CPU, HAS_IN_FLIGHT = (1 << bit for bit in range(5))
SAMPLE = struct.Struct("<Iqq")
"""A counter's id, the time and the value."""
IN_FLIGHT = struct.Struct("<qI")
"""A network's GUID, and how many of its inferences are running."""

PROCESS_ID = 16
"""The id of a stream's first declaration. Lower ids are those of the built-in columns."""
