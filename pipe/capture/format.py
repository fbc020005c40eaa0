"""Our capture format: a signature and a version, then frames, each of one stream's packets."""

import struct

SIGNATURE = b"LAYERTAP"
VERSION = 1
OPENING = struct.Struct("<8sI")
FRAME = struct.Struct("<II")
"""The stream's number, counted from 1, and the length of what follows."""
SUFFIX = ".ltap"
