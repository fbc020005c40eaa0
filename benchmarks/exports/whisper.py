"""Writes whisper's decoder without a cache: the tokens so far and the encoder's states go in.

python benchmarks/exports/whisper.py FOLDER [--model NAME] [--exporter dynamo],
with torch and transformers installed
"""

import argparse

import torch
from transformers import WhisperForConditionalGeneration


class Decoder(torch.nn.Module):
    """Gives the logits of every token."""

    def __init__(self, model):
        super().__init__()
        self.decoder, self.head = model.model.decoder, model.proj_out

    def forward(self, input_ids, encoder_hidden_states):
        states = self.decoder(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            encoder_hidden_states=encoder_hidden_states,
            use_cache=False,
        )
        return self.head(states.last_hidden_state)


def export(model, path, exporter):
    config = model.config
    example = (
        torch.ones(2, 3, dtype=torch.int64),
        torch.randn(2, config.max_source_positions, config.d_model),
    )
    axes = {"input_ids": {0: "batch", 1: "tokens"}, "encoder_hidden_states": {0: "batch"}}
    if exporter == "dynamo":
        options = {"dynamic_shapes": axes, "opset_version": 18}
    else:
        options = {"dynamic_axes": axes | {"logits": axes["input_ids"]}, "opset_version": 17}
    torch.onnx.export(
        Decoder(model).eval(),
        example,
        path,
        input_names=list(axes),
        output_names=["logits"],
        dynamo=exporter == "dynamo",
        **options,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--exporter", choices=["torchscript", "dynamo"], default="torchscript")
    arguments = parser.parse_args()
    model = WhisperForConditionalGeneration.from_pretrained(arguments.model, dtype=torch.float32)
    with torch.no_grad():
        export(model, f"{arguments.folder}/whisper_decoder.onnx", arguments.exporter)


if __name__ == "__main__":
    main()
