"""The PyTorch twin of resnet.h."""

from torch import Tensor, nn
from torch.nn.functional import max_pool2d, relu

CLASSES = 1000


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.out_channels = 4 * width if bottleneck else width
        self.body = nn.Sequential(
            *((conv_norm(inputs, width, 1), nn.ReLU(inplace=True)) if bottleneck else ()),
            conv_norm(width if bottleneck else inputs, width, 3, stride),
            nn.ReLU(inplace=True),
            conv_norm(width, self.out_channels, 1 if bottleneck else 3),
        )
        self.shortcut = nn.Sequential()
        if stride != 1 or inputs != self.out_channels:
            self.shortcut.append(conv_norm(inputs, self.out_channels, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        return relu(self.body(x).add_(self.shortcut(x)), inplace=True)


class ResNet(nn.Module):  # type: ignore[misc]
    def __init__(self, depths: list[int], bottleneck: bool) -> None:
        super().__init__()
        self.stem = conv_norm(3, 64, 7, 2)
        self.blocks = nn.Sequential()
        channels = 64
        for stage, depth in enumerate(depths):
            for i in range(depth):
                block = Block(channels, 64 << stage, 2 if stage > 0 and i == 0 else 1, bottleneck)
                self.blocks.append(block)
                channels = block.out_channels
        self.head = nn.Linear(channels, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = max_pool2d(relu(self.stem(images), inplace=True), 3, stride=2, padding=1)
        return self.head(self.blocks(x).mean((2, 3)))


def resnet18() -> ResNet:
    return ResNet([2, 2, 2, 2], bottleneck=False)


def resnet50() -> ResNet:
    return ResNet([3, 4, 6, 3], bottleneck=True)
