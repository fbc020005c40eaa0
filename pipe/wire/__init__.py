"""The profiling protocol, for both ends: batches to bytes and back. No sockets, no threads.

`encoder` and `decoder` handle a whole stream, and `packets` its framing. `armnn/` writes and reads
Arm's standard packets; `compact/` is the encoding that two layertap ends use.
"""
