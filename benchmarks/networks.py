"""Five networks with the shapes of their papers, and random weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

Activation = Callable[[], nn.Module]


def _relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def _unit(
    inputs: int,
    outputs: int,
    taps: int,
    activation: Activation = nn.Identity,
    stride: int = 1,
    groups: int = 1,
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def _classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]


class _Residual(nn.Module):
    def __init__(self, *body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.body(x)
        y += self.shortcut(x)
        return y


def resnet50() -> nn.Module:
    layers, channels = [_unit(3, 64, 7, _relu, 2), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(count):
            stride = 2 if index == 0 and width > 64 else 1
            body = (
                _unit(channels, width, 1, _relu),
                _unit(width, width, 3, _relu, stride),
                _unit(width, 4 * width, 1),
            )
            layers += (
                _Residual(*body, shortcut=None if index else _unit(channels, 4 * width, 1, stride=stride)),
                _relu(),
            )
            channels = 4 * width
    return nn.Sequential(*layers, *_classifier(channels))


class _Excitation(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, squeezed, 1),
            nn.SiLU(),
            nn.Conv2d(squeezed, channels, 1),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        gate: Tensor = self.gate(x)
        return gate * x


def _inverted(stages: list[tuple[int, int, int, int]], activation: Activation, excites: bool) -> nn.Module:
    """A stage is its channels, blocks, stride and taps."""
    layers, channels = [_unit(3, 32, 3, activation, 2)], 32
    for number, (outputs, count, stride, taps) in enumerate(stages):
        for index in range(count):
            wide = channels * (6 if number else 1)
            body = [_unit(channels, wide, 1, activation)] if number else []
            body.append(_unit(wide, wide, taps, activation, 1 if index else stride, groups=wide))
            body += [_Excitation(wide, channels // 4)] if excites else []
            body.append(_unit(wide, outputs, 1))
            layers.append(_Residual(*body) if index else nn.Sequential(*body))
            channels = outputs
    return nn.Sequential(*layers, _unit(channels, 1280, 1, activation), *_classifier(1280))


def mobilenetv2() -> nn.Module:
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    return _inverted([(*stage, 3) for stage in stages], lambda: nn.ReLU6(inplace=True), excites=False)


def efficientnet_b0() -> nn.Module:
    stages = [
        (16, 1, 1, 3),
        (24, 2, 2, 3),
        (40, 2, 2, 5),
        (80, 3, 2, 3),
        (112, 3, 1, 5),
        (192, 4, 2, 5),
        (320, 1, 1, 3),
    ]
    return _inverted(stages, lambda: nn.SiLU(inplace=True), excites=True)


class _OnChannels(nn.Module):
    """Runs layers on the channels as the last axis."""

    def __init__(self, *layers: nn.Module, scaled: int = 0) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.scale = nn.Parameter(torch.full((scaled,), 0.1)) if scaled else None

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x.permute(0, 2, 3, 1))
        return (y if self.scale is None else y * self.scale).permute(0, 3, 1, 2)


def convnext_t() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 96, 4, 4), _OnChannels(nn.LayerNorm(96))]
    for width, count in ((96, 3), (192, 3), (384, 9), (768, 3)):
        if width > 96:
            layers += _OnChannels(nn.LayerNorm(width // 2)), nn.Conv2d(width // 2, width, 2, 2)
        for _ in range(count):
            mixer = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            layers.append(
                _Residual(
                    nn.Conv2d(width, width, 7, padding=3, groups=width), _OnChannels(*mixer, scaled=width)
                )
            )
    pool, flatten, linear = _classifier(768)
    return nn.Sequential(*layers, pool, flatten, nn.LayerNorm(768), linear)


class UNet(nn.Module):
    """With batch norm, padding and half of the paper's channels."""

    def __init__(self) -> None:
        super().__init__()
        widths = 32, 64, 128, 256, 512

        def pair(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(_unit(inputs, outputs, 3, _relu), _unit(outputs, outputs, 3, _relu))

        self.downs = nn.ModuleList(itertools.starmap(pair, itertools.pairwise((3, *widths))))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.joins = nn.ModuleList(pair(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels: list[Tensor] = []
        for down in self.downs:
            x = down(nn.functional.max_pool2d(x, 2) if levels else x)
            levels.append(x)
        for up, join, level in zip(self.ups, self.joins, levels[-2::-1], strict=True):
            x = join(torch.cat([level, up(x)], 1))
        y: Tensor = self.head(x)
        return y


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "ResNet-50": resnet50,
    "MobileNetV2": mobilenetv2,
    "ConvNeXt-T": convnext_t,
    "EfficientNet-B0": efficientnet_b0,
    "U-Net": UNet,
}


def images(batch: int, extent: int, device: str = "cpu") -> Tensor:
    """Channels-last noise. Each image has a colour and a contrast of its own, which outlast pooling."""
    noise = torch.randn(batch, 3, extent, extent, device=device)
    colours, contrasts = torch.randn_like(noise[..., :1, :1]) / 2, torch.rand_like(noise[..., :1, :1]) + 0.5
    return (noise * contrasts + colours).contiguous(memory_format=torch.channels_last)
