"""Chooses a configuration for each matrix product: measured, learned, or by rule."""
