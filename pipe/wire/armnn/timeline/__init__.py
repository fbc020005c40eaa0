"""Arm NN's timeline packets: networks, plans and inferences as entities, links and events.

Writing: `structure_writer` (networks and plans) and `inference_writer`, both through `messages`.

Reading: `reader`, with `scanner` as its compiled fast path, passes inferences to `assembler`, and
the rest to `layertap_structure_reader` or `armnn_structure_reader`, by who wrote the stream.
"""
