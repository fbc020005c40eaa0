"""Writes BERT-base at 128 tokens and ViT-B/16, with seeded weights, at batch 1.

python benchmarks/exports/encoders.py FOLDER [NAME ...], with torch, transformers and onnx installed
"""

import os
import sys
import warnings
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers


class HiddenStates(torch.nn.Module):
    """A model that takes its inputs by position, and gives only its last hidden states."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


def encoder(name):
    """`bert_base` or `vit_b16`, and example inputs by name."""
    torch.manual_seed(0)
    if name == "bert_base":
        model = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
        ones = torch.ones(1, 128, dtype=torch.long)
        inputs = {"input_ids": ones * 7, "attention_mask": ones, "token_type_ids": ones * 0}
    else:
        model = transformers.ViTModel(transformers.ViTConfig(), add_pooling_layer=False)
        inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    return HiddenStates(model, list(inputs)).eval(), inputs


def main(folder, *names):
    for name in names or ("bert_base", "vit_b16"):
        (model, inputs), path = encoder(name), Path(folder, f"{name}.onnx")
        model.model.set_attn_implementation("eager")
        options = {"input_names": list(inputs), "opset_version": 17, "dynamo": False}
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, tuple(inputs.values()), path, **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
