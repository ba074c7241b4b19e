"""DINOv2-small's features in PyTorch, the peer of `features.py`. It needs only torch.

For each line `PRECISION BATCH IMAGES` on its input, it prints the seconds that those images took.
"""

import sys
import time

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

WIDTH, HEADS, BLOCKS, PATCH, SIDE = 384, 6, 12, 14, 224


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, 1e-6), nn.LayerNorm(WIDTH, 1e-6)
        self.qkv, self.output = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.scale1, self.scale2 = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = torch.addcmul(x, self.scale1, self.output(mixed))
        return torch.addcmul(x, self.scale2, self.mlp(self.norm2(x)))


class DinoV2(nn.Module):
    """The weights are random, and the positions have the images' size already."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, PATCH, stride=PATCH)
        self.token = nn.Parameter(0.02 * torch.randn(1, 1, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + (SIDE // PATCH) ** 2, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.norm = nn.LayerNorm(WIDTH, 1e-6)

    def forward(self, images: Tensor) -> Tensor:
        x = ((images.permute(0, 3, 1, 2) / 255 - 0.45) / 0.225).to(self.token.dtype)
        patches = self.patches(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(len(x), -1, -1), patches], dim=1) + self.positions
        return self.norm(self.blocks(tokens)[:, 0]).float()


@torch.inference_mode()
def main() -> None:
    models = {name: DinoV2().to(getattr(torch, name)).eval() for name in ("float32", "bfloat16")}
    for line in sys.stdin:
        precision, batch, count = line.split()
        images = torch.randint(256, (int(count), SIDE, SIDE, 3), dtype=torch.uint8)
        start = time.perf_counter()
        torch.cat([models[precision](part) for part in images.split(int(batch))])
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
