"""The size limits past which a model is refused. Each lies well above real use."""

MAX_MODEL_BYTES = 2 << 30
"""The largest model file, which is all that protobuf and FlatBuffers can hold.

External data does not count.
"""

MAX_TENSOR_BYTES = 16 << 30
MAX_WORKING_BYTES = 64 << 30
"""The working memory of one plan, with its inputs and outputs."""

SPARE_BYTES = 256 << 20
"""The memory that unpacking weights, or one round of folding, may use however small the model."""

MAX_FILL_BYTES = 1 << 30
"""The bytes of ConstantOfShape results that `optimize` may fold, beyond SPARE_BYTES."""

MAX_WEIGHT_EXPANSION = 100
"""The largest ratio of unpacked weights to the bytes stored for them, beyond SPARE_BYTES."""

MAX_REGION_SAMPLES = 4096
"""The most samples that RoiAlign takes along one side of a bin."""

MAX_RANK = 32
MAX_LAYERS = 1_000_000
"""The most layers in a network, counted after functions have been inlined."""

MAX_NESTING = 24
"""The deepest nesting of subgraphs and function calls."""
