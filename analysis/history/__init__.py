"""What is kept of past inferences, in bounded memory."""
