"""The networks that are timed as ONNX files: those of `networks.py`, and stock ones from other libraries."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.networks import NETWORKS


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    sample_shape: tuple[int, ...]
    library: str = "torch"  # What `build` imports.

    @property
    def dynamic_axes(self) -> dict[int, str]:
        """The names of the input's axes that a file leaves open. A vocoder's input has its channels last."""
        is_image = len(self.sample_shape) == 3
        return {0: "batch", 2: "height", 3: "width"} if is_image else {0: "batch", 1: "frames"}


def _timm(name: str, extent: int, **options: Any) -> Network:
    def build() -> nn.Module:
        import timm

        model: nn.Module = timm.create_model(name, **options)
        return model

    return Network(build, (3, extent, extent), "timm")


def _shufflenet() -> nn.Module:
    from torchvision.models import shufflenet_v2_x1_0

    model: nn.Module = shufflenet_v2_x1_0()
    return model


class _Pyramid(nn.Module):
    """ResNet-18 under a feature pyramid network. It returns the five levels, finest first."""

    def __init__(self) -> None:
        from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

        super().__init__()
        self.backbone = resnet_fpn_backbone(
            backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d, trainable_layers=5
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.backbone(x).values())


class _VaeDecoder(nn.Module):
    """Stable Diffusion's decoder, with a quarter of its channels and two blocks to a level."""

    def __init__(self) -> None:
        from diffusers import AutoencoderKL

        super().__init__()
        self.vae = AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(32, 64, 128, 128),
            layers_per_block=1,
            norm_num_groups=8,
        )

    def forward(self, x: Tensor) -> Tensor:
        image: Tensor = self.vae.decode(x, return_dict=False)[0]
        return image


def _hifigan() -> nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    model: nn.Module = SpeechT5HifiGan(SpeechT5HifiGanConfig())
    # The stock weights are so small that the signal dies out. These keep its variance.
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            terms = layer.in_channels * layer.kernel_size[0] / layer.stride[0]
            nn.init.normal_(layer.weight, std=0.8 / math.sqrt(terms))
    return model


# The heavier networks have smaller inputs, so that none takes much longer than ResNet-50.
ZOO: dict[str, Network] = {
    **{name: Network(build, (3, 224, 224)) for name, build in NETWORKS.items()},
    "U-Net": Network(NETWORKS["U-Net"], (3, 128, 128)),
    "resnext50_32x4d": _timm("resnext50_32x4d", 160),
    "regnety_016": _timm("regnety_016", 224),
    "mobilenetv3_large_100": _timm("mobilenetv3_large_100", 224),
    "tf_efficientnet_b0": _timm("tf_efficientnet_b0", 224),
    "densenet121": _timm("densenet121", 192),
    # The stock layer scale of 1e-6 would hide every block from the check of the outputs.
    "convnext_tiny": _timm("convnext_tiny", 160, ls_init_value=0.1),
    "cspdarknet53": _timm("cspdarknet53", 160, features_only=True, out_indices=(3, 4, 5)),
    "shufflenet_v2_x1_0": Network(_shufflenet, (3, 224, 224), "torchvision"),
    "resnet18_fpn": Network(_Pyramid, (3, 160, 160), "torchvision"),
    "vae_decoder": Network(_VaeDecoder, (4, 12, 12), "diffusers"),
    "hifigan": Network(_hifigan, (24, 80), "transformers"),
}


def samples(name: str, batch: int) -> Tensor:
    """Noise for a network."""
    return noise(batch, *ZOO[name].sample_shape)


def noise(*shape: int) -> Tensor:
    """Each channel of each sample has a mean and a contrast, which outlast pooling."""
    values, own = torch.randn(shape), (*shape[:2], *[1] * (len(shape) - 2))
    return values * (torch.rand(own) + 0.5) + torch.randn(own) / 2
