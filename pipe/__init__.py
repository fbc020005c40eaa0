"""Profiling: the data model, Arm NN's wire protocol, the service that sends and the collector."""
