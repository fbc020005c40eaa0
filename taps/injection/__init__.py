"""How the taps get into a process: the launcher, the import hook, and the proofs."""
