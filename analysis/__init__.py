"""Finds which layer became slower, on which backend, since when, and why.

`history/` keeps past inferences, `statistics/` finds changes in them, and `causes/` names the
cause of each. `explain`, `diff` and `top` give the answers of the commands of those names.
"""
