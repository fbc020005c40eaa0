"""Change points and confidence intervals of series of times."""
