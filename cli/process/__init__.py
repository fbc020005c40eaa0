"""What long-running commands do to their own process: signals and the heap."""
