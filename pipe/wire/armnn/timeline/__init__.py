"""Arm NN's timeline packets: networks, plans and inferences as entities, links and events."""
