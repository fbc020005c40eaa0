"""The GPU benchmark's networks, with seeded weights: as CUDA graphs, and exported to ONNX.

`python -m benchmarks.gpu_models NAME FOLDER` writes one, so that several can be written at once.
"""

import copy
import sys
from pathlib import Path

import torch

from .models import seeded_model

TOKENS = 128
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-5,
}
"""The configuration of SmolLM2-135M."""

MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
"""How all-MiniLM-L6-v2 differs from BERT-base."""

_TORCHVISION = {
    "resnet50": "resnet50",
    "mobilenetv2": "mobilenet_v2",
    "convnext": "convnext_tiny",
    "vit": "vit_b_16",
}


class Encoder(torch.nn.Module):
    """BERT, from its three inputs to its hidden states."""

    def __init__(self, **sizes):
        from transformers import BertConfig, BertModel

        super().__init__()
        config = BertConfig(**sizes, attn_implementation="sdpa")
        self.bert = BertModel(config, add_pooling_layer=False)

    def forward(self, input_ids, attention_mask, token_type_ids):
        # A ready mask: making one from zeros and ones, transformers would wait for the device.
        mask = attention_mask[:, None, None, :].bool()
        return self.bert(input_ids, mask, token_type_ids).last_hidden_state


class Decoder(torch.nn.Module):
    """One token of SmolLM2 over a cache of fixed length, as a CUDA graph needs it."""

    def __init__(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        self.llama = LlamaForCausalLM(LlamaConfig(**SMOLLM2, attn_implementation="sdpa"))

    def forward(self, input_ids, attention_mask, position_ids, *past):
        from transformers import DynamicCache

        cache = DynamicCache()
        for index, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, index)
        mask = attention_mask[:, None, None, :].bool()
        return self.llama(input_ids, mask, position_ids, cache, use_cache=True).logits


def network(name):
    """Return a network in evaluation mode, with the same weights at every call."""
    torch.manual_seed(0)
    if name in ("bert", "minilm"):
        return (Encoder() if name == "bert" else Encoder(**MINILM)).eval()
    if name == "smollm2":
        return Decoder().eval()
    import torchvision

    model = torchvision.models.get_model(_TORCHVISION[name]).eval()
    # As they come, ViT's head is zero and ConvNeXt's blocks are switched off, which hides errors.
    for key, weight in model.named_parameters():
        if key.startswith("heads.") or key.endswith("layer_scale"):
            torch.nn.init.uniform_(weight, -0.3, 0.3)
    return model


def example_inputs(model, batch):
    """Return a network's inputs by name, in order."""
    if isinstance(model, Encoder):
        ids = torch.randint(100, (batch, TOKENS))
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    if isinstance(model, Decoder):
        config, ids = model.llama.config, torch.randint(100, (batch, 1))
        shape = batch, config.num_key_value_heads, TOKENS - 1, config.head_dim
        return {
            "input_ids": ids,
            "attention_mask": torch.ones(batch, TOKENS, dtype=torch.long),
            "position_ids": ids * 0 + TOKENS - 1,
            **{f"past.{i}": torch.randn(shape) for i in range(2 * config.num_hidden_layers)},
        }
    return {"input": torch.randn(batch, 3, 224, 224)}


def cuda_graph(model, inputs, mode):
    """Return a callable that replays a network as a CUDA graph and waits, and the graph's outputs.

    Batch norms are folded, images are channels-last, and cuDNN chooses by measurement. Fast math
    is tf32.
    """
    from torch.fx.experimental.optimization import fuse

    dtype = torch.float16 if mode == "float16" else torch.float32
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = mode == "fast math"
    has_batch_norms = any(isinstance(x, torch.nn.BatchNorm2d) for x in model.modules())
    model = (fuse if has_batch_norms else copy.deepcopy)(model).to("cuda", dtype)
    model = model.to(memory_format=torch.channels_last)
    values = [x.to("cuda", dtype if x.is_floating_point() else None) for x in inputs.values()]
    if "input" in inputs:
        values = [values[0].to(memory_format=torch.channels_last)]
    with torch.no_grad():
        for _ in range(3):
            model(*values)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = model(*values)

    def replay(kept=(model, values)):
        graph.replay()
        torch.cuda.synchronize()

    return replay, outputs


def eager_generation(decoder, prompt, count):
    """Return a callable that has `generate` write `count` tokens in float16, after a prompt."""
    llama = copy.deepcopy(decoder.llama).to("cuda", torch.float16)
    prompt = torch.tensor(prompt, device="cuda")
    options = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    return lambda: llama.generate(prompt, do_sample=False, **options).tolist()


def export(model, path, free_axes):
    """Write an encoder or classifier as ONNX, whose first axes are free and have these names."""
    inputs = example_inputs(model, 2)
    torch.onnx.export(
        *(model, tuple(inputs.values()), path),
        input_names=list(inputs),
        output_names=["output"],
        dynamic_axes={name: dict(enumerate(free_axes)) for name in (*inputs, "output")},
        opset_version=17,
        dynamo=False,
    )


def write(name, folder):
    """Write `name`'s ONNX file into `folder`."""
    unfinished = Path(folder, f"{name}.unfinished")
    if name in ("resnet50", "mobilenetv2"):
        # With PyTorch's initial weights, their activations would vanish or explode.
        unfinished.write_bytes(seeded_model(name))
    elif name == "smollm2":
        from .exports import decoder

        with torch.no_grad():
            decoder.export(network(name).llama, unfinished, "torchscript")
    else:
        export(network(name), unfinished, ["batch", "length"] if name == "minilm" else ["batch"])
    unfinished.replace(Path(folder, f"{name}.seeded.onnx"))


if __name__ == "__main__":
    write(*sys.argv[1:])
