"""The words of a profiler's switches, which are in an array so that native code can read them."""

RECORDING, CAPTURING, DEBUGGING = range(3)
