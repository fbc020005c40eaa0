"""The sizes past which a model is refused. Each lies well above real use."""

MAX_MODEL_BYTES = 2 << 30
"""A model file, which is all that protobuf and FlatBuffers can hold. External data is apart."""

MAX_TENSOR_BYTES = 16 << 30
MAX_WORKING_BYTES = 64 << 30
"""The working memory of one plan, with its inputs and outputs."""

SPARE_BYTES = 256 << 20
"""What unpacking weights, or one round of folding, may make however small the model is."""

MAX_FILL_BYTES = 1 << 30
"""Past SPARE_BYTES: the weights of one repeated value that `optimize` may fold."""

MAX_WEIGHT_EXPANSION = 100
"""Past SPARE_BYTES: sparse and external weights, against the bytes that are stored for them."""

MAX_RANK = 32
MAX_LAYERS = 1_000_000
"""Counted after functions have been expanded."""

MAX_NESTING = 24
"""Subgraphs within subgraphs, and functions calling functions."""
