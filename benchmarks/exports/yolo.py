"""Writes a detector of YOLOv8n's published architecture, with seeded weights and NMS in the graph.

python benchmarks/exports/yolo.py FOLDER, with torch installed

As in Ultralytics' own export, boxes are filtered by score, so that later shapes depend on the data.
"""

import sys
from pathlib import Path

import torch
from torch import nn

CLASSES, BINS, MOST, CANDIDATES = 80, 16, 300, 200
THRESHOLD = 0.25


def block(before, after, size=1, stride=1):
    convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after, momentum=1.0), nn.SiLU())


class C2f(nn.Module):
    def __init__(self, before, after, depth=1, shortcut=False):
        super().__init__()
        half, self.shortcut = after // 2, shortcut
        self.first, self.last = block(before, after), block((2 + depth) * half, after)
        pairs = (nn.Sequential(block(half, half, 3), block(half, half, 3)) for _ in range(depth))
        self.pairs = nn.ModuleList(pairs)

    def forward(self, x):
        x = self.first(x)
        parts = list(x.split(self.pairs[0][0][0].in_channels, 1))
        for pair in self.pairs:
            parts.append(parts[-1] + pair(parts[-1]) if self.shortcut else pair(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Pyramid(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.last = block(width, width // 2), block(2 * width, width)

    def forward(self, x):
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(nn.functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


class Suppression(torch.autograd.Function):
    """ONNX's NonMaxSuppression. While tracing, any indices will do."""

    @staticmethod
    def forward(context, boxes, scores):
        return torch.zeros(2, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, boxes, scores):
        limits = (graph.op("Constant", value_t=torch.tensor([x])) for x in (MOST, 0.45))
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()

        def stage(width, depth):
            return [block(width // 2, width, 3, 2), C2f(width, width, depth, shortcut=True)]

        def heads(hidden, outputs):
            return nn.ModuleList(
                nn.Sequential(
                    block(width, hidden, 3), block(hidden, hidden, 3), nn.Conv2d(hidden, outputs, 1)
                )
                for width in (64, 128, 256)
            )

        self.fine = nn.Sequential(block(3, 16, 3, 2), *stage(32, 1), *stage(64, 2))
        self.middle = nn.Sequential(*stage(128, 2))
        self.coarse = nn.Sequential(*stage(256, 1), Pyramid(256))
        self.up = nn.ModuleList([C2f(384, 128), C2f(192, 64)])
        self.shrink = nn.ModuleList([block(64, 64, 3, 2), block(128, 128, 3, 2)])
        self.down = nn.ModuleList([C2f(192, 128), C2f(384, 256)])
        self.boxes, self.classes = heads(64, 4 * BINS), heads(CLASSES, CLASSES)
        self.expectation = nn.Conv2d(BINS, 1, 1, bias=False)
        self.expectation.weight.data = torch.arange(float(BINS)).view(1, BINS, 1, 1)
        cells = [
            (x, y, step)
            for step in (8, 16, 32)
            for y in range(640 // step)
            for x in range(640 // step)
        ]
        self.cells = torch.tensor(cells).float().T

    def predict(self, images):
        """The corners [1, 4, 8400] and the logits [1, classes, 8400]."""

        def doubled(x):
            return nn.functional.interpolate(x, scale_factor=2.0)

        fine = self.fine(images)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.up[0](torch.cat([doubled(coarse), middle], 1))
        fine = self.up[1](torch.cat([doubled(middle), fine], 1))
        middle = self.down[0](torch.cat([self.shrink[0](fine), middle], 1))
        coarse = self.down[1](torch.cat([self.shrink[1](middle), coarse], 1))
        bins, logits = (
            torch.cat([f(x).flatten(2) for f, x in zip(fs, (fine, middle, coarse), strict=True)], 2)
            for fs in (self.boxes, self.classes)
        )
        reach = self.expectation(bins.view(1, 4, BINS, -1).transpose(2, 1).softmax(1)).view(
            1, 4, -1
        )
        (before, after), centres = reach.split(2, 1), self.cells[:2] + 0.5
        return torch.cat([centres - before, centres + after], 1) * self.cells[2], logits

    def forward(self, images):
        """[MOST, 6]: each detection's corners, score and class, then zeros."""
        corners, logits = self.predict(images)
        scores, classes = logits.sigmoid().transpose(1, 2)[0].max(1)
        passed = scores > THRESHOLD
        boxes, scores, classes = corners[0].T[passed], scores[passed], classes[passed].float()
        apart = boxes + classes[:, None] * 1280  # so that classes do not suppress each other
        kept = Suppression.apply(apart[None], scores[None, None])[:, 2]
        found = torch.cat([boxes[kept], scores[kept, None], classes[kept, None]], 1)
        return nn.functional.pad(found, (0, 0, 0, MOST - found.shape[0]))


def main(folder):
    torch.manual_seed(0)
    detector, images = Detector(), torch.randn(1, 3, 640, 640)
    with torch.no_grad():
        detector.predict(images)  # sets the batch norms' statistics
        best = detector.eval().predict(images)[1].amax(1).flatten()
        excess = best.topk(CANDIDATES).values[-1] - torch.tensor(THRESHOLD).logit()
        for head in detector.classes:
            head[-1].bias -= excess
    names = {"input_names": ["images"], "output_names": ["detections"]}
    path = Path(folder, "yolo_nms.onnx")
    torch.onnx.export(detector, (images,), path, opset_version=17, dynamo=False, **names)


if __name__ == "__main__":
    main(sys.argv[1])
