"""Runs a loaded network: checks its inputs, walks a plan and records the inference."""
