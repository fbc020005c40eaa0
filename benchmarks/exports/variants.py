"""Writes a transformer in the forms that onnxruntime's own tools give it.

python benchmarks/exports/variants.py MODEL [FORM...], with onnxruntime, onnx-ir, sympy and torch
installed. Each form is written beside the model, as NAME_FORM.onnx.
"""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import optimizer
from onnxruntime.transformers.onnx_model import OnnxModel


def float16(path):
    model = OnnxModel(onnx.load(path))
    model.convert_float_to_float16(use_symbolic_shape_infer=False)
    return model


def optimised(path):
    return optimizer.optimize_model(str(path), "bert", opt_level=1)


def int4(path):
    quantiser = MatMulNBitsQuantizer(onnx.load(path), block_size=32, is_symmetric=True)
    quantiser.process()
    return quantiser.model


if __name__ == "__main__":
    forms = {form.__name__: form for form in (float16, optimised, int4)}
    source = Path(sys.argv[1])
    for name in sys.argv[2:] or forms:
        forms[name](source).save_model_to_file(str(source.with_stem(f"{source.stem}_{name}")))
