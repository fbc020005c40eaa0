"""Stages incidents in running programs, and checks what `explain` and `diff` make of them.

- `models.py`, `torch_models.py`: the networks, and their inputs at any size.
- `programs.py`: a serving loop on each runtime, whose layers can be slowed.
- `faults.py`: the ways to make it slow, each with the answer that is right.
- `scenes.py`, `staging.py`, `outcomes.py`: what is staged, in a process each, and its judging.
- `gate.py`: pairs of model files for `layertap diff`.
"""
