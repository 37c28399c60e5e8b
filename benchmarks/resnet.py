"""ResNet-50 in plain torch."""

from torch import Tensor, nn

RESNET_50, SHRUNKEN = (3, 4, 6, 3), (1, 1)
"""The number of blocks in each stage."""


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_convolution(inputs, width, 1),
            nn.ReLU(),
            *_convolution(width, width, 3, stride),
            nn.ReLU(),
            *_convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Sequential(
            *(_convolution(inputs, 4 * width, 1, stride) if inputs != 4 * width else ())
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    def __init__(self, stages: tuple[int, ...]) -> None:
        super().__init__()
        layers, inputs = [*_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
        for stage, blocks in enumerate(stages):
            for block in range(blocks):
                layers.append(Bottleneck(inputs, 64 << stage, 2 if stage and not block else 1))
                inputs = 256 << stage
        self.features = nn.Sequential(*layers)
        self.classifier = nn.Linear(inputs, 1000)

    def forward(self, images: Tensor) -> Tensor:
        """The loss of calling every image the first class."""
        return -self.classifier(self.features(images).mean((2, 3))).log_softmax(1)[:, 0].mean()
