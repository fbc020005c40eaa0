"""What all taps share. The calling thread queues a few numbers, and the pump does the rest."""
