"""Detects why a network became slower. Each file detects one kind of cause."""
