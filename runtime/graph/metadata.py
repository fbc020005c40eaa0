"""What a model file says about itself."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ModelMetadata:
    """Its fields have the names that onnxruntime gives them."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = (1 << 63) - 1
    """The largest int64 where the file gives none, as in onnxruntime."""
    custom_metadata_map: dict[str, str] = field(default_factory=dict)
