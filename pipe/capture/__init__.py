"""Capture files: writes our format, and reads ours, Arm NN's and gatord's."""

from .reader import read_capture
from .writer import CaptureFile, CaptureFolder

__all__ = ["CaptureFile", "CaptureFolder", "read_capture"]
