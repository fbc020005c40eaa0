"""Statistics of times: change points, confidence intervals, and the test for a slower layer."""
