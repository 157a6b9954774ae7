"""Trains the demo's model on generated scenes: `python experiments/train_demo.py mpsearch/demo/model.onnx`.

Needs PyTorch, which mpsearch itself does not. It takes about a minute on a GPU.
"""

import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from mpsearch.demo.scenes import CLASSES, HEIGHT, MEAN, STD, WIDTH, scene

FIRST_SEED, SCENES, STEPS, BATCH = 1_000_000, 6000, 5000, 32


def block(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(block(3, 16, 2), block(16, 16))
        self.down = nn.Sequential(block(16, 48, 2), block(48, 48), block(48, 48))
        self.deep = nn.Sequential(block(48, 80, 2), block(80, 80), block(80, 80), block(80, 48, kernel=1))
        self.up = nn.Sequential(block(96, 64), block(64, 48), block(48, 16, kernel=1))
        self.fine = block(32, 16)
        self.head = nn.Conv2d(16, len(CLASSES), 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        half = self.stem(image)
        quarter = self.down(half)
        features = self.up(torch.cat([functional.interpolate(self.deep(quarter), scale_factor=2), quarter], 1))
        features = self.fine(torch.cat([functional.interpolate(features, scale_factor=2), half], 1))
        return functional.interpolate(self.head(features), scale_factor=2, mode="bilinear")


def main(path: str) -> None:
    with ProcessPoolExecutor() as pool:
        scenes = list(pool.map(scene, range(FIRST_SEED, FIRST_SEED + SCENES), chunksize=50))
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, masks = (torch.from_numpy(np.stack(part)).to(device) for part in zip(*scenes, strict=True))
    mean, std = torch.tensor(MEAN, device=device), torch.tensor(STD, device=device)

    model = UNet().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS)
    for step in range(STEPS):
        picks = torch.randint(SCENES, (BATCH,), device=device)
        logits = model(((images[picks] / 255 - mean) / std).permute(0, 3, 1, 2))
        loss = functional.cross_entropy(logits, masks[picks].long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 500 == 499:
            print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)

    example = torch.zeros(1, 3, HEIGHT, WIDTH)
    names = {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(model.cpu().eval(), (example,), path, opset_version=17, dynamo=False, **names)


if __name__ == "__main__":
    main(sys.argv[1])
