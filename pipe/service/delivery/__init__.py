"""From the pump to the destinations: a bounded queue and a thread for each.

`destination_queue` builds each destination's batches, and drops inferences when it is full.
`sink_feed` empties a queue into a sink. `connection` empties one into a socket, as the packets that
`protocol_state` gets from `pipe.wire`.
"""
