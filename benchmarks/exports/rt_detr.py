"""Writes RT-DETR with a ResNet-18 backbone, as transformers defines it, with seeded weights.

python benchmarks/exports/rt_detr.py FOLDER, with torch and transformers installed
"""

import sys
from pathlib import Path

import torch
from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        backbone = RTDetrResNetConfig(
            layer_type="basic",
            depths=[2, 2, 2, 2],
            hidden_sizes=[64, 128, 256, 512],
            out_indices=[2, 3, 4],
        )
        config = RTDetrConfig(
            backbone_config=backbone,
            freeze_backbone_batch_norms=False,
            encoder_in_channels=[128, 256, 512],
            hidden_expansion=0.5,
            decoder_layers=3,
            num_labels=80,
        )
        self.model = RTDetrForObjectDetection(config)

    def forward(self, pixels):
        result = self.model(pixel_values=pixels)
        return result.logits, result.pred_boxes


def main(folder):
    torch.manual_seed(0)
    detector, pixels = Detector().eval(), torch.randn(1, 3, 640, 640)
    with torch.no_grad():
        for module in detector.modules():
            if isinstance(module, torch.nn.Linear):  # some start at zero, and would give only ties
                module.weight.normal_(0, 0.5 * module.in_features**-0.5)
            elif isinstance(module, torch.nn.BatchNorm2d):  # one pass then sets its statistics
                module.momentum = 1.0
                module.train()
        detector(pixels)
    names = {"input_names": ["pixel_values"], "output_names": ["logits", "pred_boxes"]}
    path = Path(folder, "rt_detr.onnx")
    torch.onnx.export(detector.eval(), (pixels,), path, opset_version=17, dynamo=False, **names)


if __name__ == "__main__":
    main(sys.argv[1])
