"""Fits a segmentation head on Hugging Face's ResNet-50 and exports it: `python resnet.py OUTPUT.onnx`.

Needs PyTorch and transformers. The head is one 1x1 convolution on two stages, fitted by ridge regression.
"""

import sys

import numpy as np
import referee
import torch
from torch.nn import functional
from transformers import ResNetModel


class Segmenter(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = ResNetModel.from_pretrained("microsoft/resnet-50").eval()
        self.head = torch.nn.Conv2d(1024 + 2048, referee.CLASSES, 1, bias=False)

    def features(self, x: torch.Tensor) -> torch.Tensor:
        *_, third, fourth = self.backbone(x, output_hidden_states=True).hidden_states
        return torch.cat([third, functional.interpolate(fourth, scale_factor=2, mode="bilinear")], 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.interpolate(self.head(self.features(x)), scale_factor=16, mode="bilinear")


@torch.no_grad()
def main(path: str) -> None:
    model, paths = Segmenter().eval(), referee.files("images")[::3]
    rows = torch.cat([model.features(torch.from_numpy(x))[0].flatten(1).T for x in referee.tensors(paths)])
    labels = torch.from_numpy(np.array(referee.masks(paths))[:, 8::16, 8::16].ravel()).long()
    targets = functional.one_hot(labels, referee.CLASSES + 1)[:, :-1].float()
    gram = rows.T @ rows
    weights = torch.linalg.solve(gram + 0.3 * gram.diag().mean() * torch.eye(len(gram)), rows.T @ targets)
    model.head.weight.copy_(weights.T[..., None, None])
    torch.onnx.export(
        model,
        (torch.zeros(referee.SHAPE),),
        path,
        input_names=["x"],
        output_names=["y"],
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    main(sys.argv[1])
