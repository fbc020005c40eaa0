"""Capture files: writes our format, and reads ours, Arm NN's and gatord's."""

from .folder import CaptureFolder
from .reader import read_capture
from .writer import CaptureFile

__all__ = ["CaptureFile", "CaptureFolder", "read_capture"]
