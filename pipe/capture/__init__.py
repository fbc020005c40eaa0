"""Capture files: ours to write, and ours, Arm NN's and gatord's to read."""

from .reader import read_capture
from .writer import CaptureFile, CaptureFolder

__all__ = ["CaptureFile", "CaptureFolder", "read_capture"]
