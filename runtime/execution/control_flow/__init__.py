"""Runs If, Loop, Scan and SequenceMap on the plans of their subgraphs, and times what is inside."""
