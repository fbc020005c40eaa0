"""The native functions that steps run. They check no bounds: their lowerings see to that."""
