"""Fits a segmentation head on a pretrained backbone and exports it: `python backbones.py NAME OUTPUT.onnx`.

Needs PyTorch, transformers and onnxscript. The head is one 1x1 convolution, fitted to CamVid by ridge regression.
"""

import sys

import numpy as np
import referee
import torch
from torch.nn import functional
from transformers import AutoModel

# The weights on Hugging Face, and the input's height and width.
BACKBONES = {
    "resnet18": ("microsoft/resnet-18", (256, 320)),
    "resnet50": ("microsoft/resnet-50", (352, 480)),
    "dinov2": ("facebook/dinov2-small", (224, 308)),
    "vit": ("google/vit-base-patch16-224", (224, 224)),
}


class Segmenter(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        weights, self.size = BACKBONES[name]
        self.backbone = AutoModel.from_pretrained(weights)
        self.head = torch.nn.LazyConv2d(referee.CLASSES, 1, bias=False)

    def features(self, x: torch.Tensor) -> torch.Tensor:
        found = self.backbone(x, output_hidden_states=True)
        if patch := getattr(self.backbone.config, "patch_size", None):
            return found.last_hidden_state[:, 1:].transpose(1, 2).unflatten(2, [side // patch for side in self.size])
        *_, third, fourth = found.hidden_states
        return torch.cat([third, functional.interpolate(fourth, scale_factor=2, mode="bilinear")], 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.interpolate(self.head(self.features(x)), size=self.size, mode="bilinear")


@torch.no_grad()
def main(name: str, path: str) -> None:
    model, paths = Segmenter(name).eval(), referee.files("images")[::3]
    images = [torch.from_numpy(x) for x in referee.tensors(paths, (1, 3, *model.size))]
    features = torch.cat([model.features(x) for x in images])
    masks = torch.from_numpy(np.array(referee.masks(paths)))[:, None]
    labels = functional.interpolate(masks, features.shape[2:], mode="nearest-exact").long().ravel()
    rows = features.permute(0, 2, 3, 1).flatten(0, 2)
    targets = functional.one_hot(labels, referee.CLASSES + 1)[:, :-1].float()
    gram = rows.T @ rows
    weights = torch.linalg.solve(gram + 0.3 * gram.diag().mean() * torch.eye(len(gram)), rows.T @ targets)
    model(images[0])  # gives the head its shape
    model.head.weight.copy_(weights.T[..., None, None])
    torch.onnx.export(model, (images[0],), path, input_names=["x"], output_names=["y"], external_data=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
