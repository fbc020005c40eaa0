"""The PyTorch models of the incidents. They take the inputs that `models.py` describes."""

import torch
from torch import nn

from .models import CHANNELS, HEADS, WIDTH


class Convnet(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.stem = nn.Conv2d(3, CHANNELS, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), nn.BatchNorm2d(CHANNELS), nn.ReLU()
            )
            for _ in range(2 * depth)
        )

    def forward(self, image):
        x = self.stem(image)
        for block in self.blocks:
            x = x + block(x)
        return x.mean((2, 3))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act = nn.LayerNorm(WIDTH), nn.GELU()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x, *past):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        y = nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.down(self.act(self.up(x)))


class Transformer(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, hidden, *cache):
        for n, block in enumerate(self.blocks):
            hidden = block(hidden, *cache[2 * n : 2 * n + 2])
        return hidden


class Solver(Transformer):
    """One block, after an iteration to a fixed point, which a NaN never reaches."""

    def __init__(self, depth):
        super().__init__(1)

    def forward(self, hidden):
        for _ in range(40):
            hidden, before = torch.tanh(hidden) / 2, hidden
            if (hidden - before).square().mean() < 0.1:
                break
        return super().forward(hidden)


MODELS = {"convnet": Convnet, "solver": Solver, "encoder": Transformer, "decoder": Transformer}
