"""The matrix products of bytes and of bfloat16, on the instructions that are made for them."""
