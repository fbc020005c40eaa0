"""Each layer's time as a pprof profile, which Pyroscope and `go tool pprof` read."""

from .sink import PprofProfile

__all__ = ["PprofProfile"]
