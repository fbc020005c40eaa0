"""Writes a causal language model with a key-value cache: past in, present out.

python benchmarks/exports/decoder.py FILE [--model NAME] [--exporter dynamo] [--layers N],
with torch and transformers installed
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, DynamicCache


class Decoder(torch.nn.Module):
    """Takes and gives the cache as plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = DynamicCache()
        for index, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key[:, :, :0], value[:, :, :0], index)
            cache.layers[index].keys, cache.layers[index].values = key, value
        logits = self.model(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
        ).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(model, path, exporter):
    config, (batch, tokens, past) = model.config, (2, 3, 5)
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    ends = [f"{i}.{x}" for i in range(config.num_hidden_layers) for x in ("key", "value")]
    example = (
        torch.ones(batch, tokens, dtype=torch.int64),
        torch.ones(batch, past + tokens, dtype=torch.int64),
        torch.arange(past, past + tokens).repeat(batch, 1),
        [torch.randn(batch, heads, past, size) for _ in ends],
    )
    pasts, presents = ([f"{x}.{end}" for end in ends] for x in ("past_key_values", "present"))
    inputs, outputs = ["input_ids", "attention_mask", "position_ids", *pasts], ["logits", *presents]
    new = {0: "batch", 1: "tokens"}
    whole = {0: "batch", 1: "total"}
    cached = {0: "batch", 2: "past"}
    if exporter == "dynamo":
        options = {"dynamic_shapes": (new, whole, new, [cached] * len(ends)), "opset_version": 18}
    else:
        axes = dict(zip(inputs, [new, whole, new, *[cached] * len(ends)], strict=True))
        axes |= {"logits": new} | {name: {0: "batch", 2: "total"} for name in presents}
        options = {"dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(
        Decoder(model).eval(),
        example,
        path,
        input_names=inputs,
        output_names=outputs,
        dynamo=exporter == "dynamo",
        **options,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--exporter", choices=["torchscript", "dynamo"], default="torchscript")
    parser.add_argument("--layers", type=int, help="keep only the first so many")
    parser.add_argument("--attention", default="sdpa", choices=["sdpa", "eager"])
    arguments = parser.parse_args()
    options = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32, attn_implementation=arguments.attention, **options
    )
    with torch.no_grad():
        export(model, arguments.file, arguments.exporter)


if __name__ == "__main__":
    main()
