"""The parts of onnxruntime's session interface: providers, values, I/O binding, profile files."""
