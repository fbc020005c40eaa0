"""From a batch to its destinations: a bounded queue and a thread for each."""
