"""A case for every operator, in each form and type, for comparing with onnxruntime."""

from . import arithmetic, classical, contrib, movement, networks
from .data import FORMS, TYPES, Case, Data

__all__ = ["FORMS", "TYPES", "Case", "cases"]

NEVER_EMPTY = {"Einsum", "FeatureVectorizer", "GRU", "LSTM"} | {
    f"ms.{op}" for op in ("DynamicQuantizeLSTM", "GroupQueryAttention", "QAttention")
}
"""On an empty batch of these, onnxruntime aborts the process."""


def cases(form, dtype):
    """The cases in one of FORMS, on data of one of TYPES. onnxruntime runs only some of them."""
    data, seen = Data(form, dtype), {}
    for module in (arithmetic, movement, networks, classical, contrib):
        for case in module.cases(data):
            name = case.op.removeprefix("ai.onnx.ml.").replace("com.microsoft.", "ms.")
            seen[name] = seen.get(name, 0) + 1
            is_new = case.is_typed or dtype == "float32"
            if is_new and not (form == "empty" and name in NEVER_EMPTY):
                yield f"{name}:{seen[name]}", case
