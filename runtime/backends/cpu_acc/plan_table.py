"""The layout of the table of int64 in which the executor finds a stage. Fields are word indices."""

(
    STEPS, STEP_COUNT, PATCHES, PATCH_COUNT, STAMPS, ROW_COUNT, POOL, SCRATCH, SCRATCH_BYTES,
    INTERRUPTED, START_NS,
) = range(11)  # fmt: skip
"""The fields of a plan. A run that is timed in nanoseconds leaves its start in START_NS."""

KERNEL, ARGUMENTS, TASKS, CHUNKS, ROW, STEP_WORDS = range(6)
"""Of a step. One with no kernel only stamps. The time up to its end goes to its row, unless -1."""

TARGET, SLOT, OFFSET, PATCH_WORDS = range(4)
"""Of a patch: the word at TARGET is set to point OFFSET bytes into the caller's array in SLOT."""
