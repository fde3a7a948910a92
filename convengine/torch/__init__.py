"""convengine inside PyTorch. docs/frameworks.md describes it."""

from convengine.torch.conversion import convert
from convengine.torch.explaining import explain
from convengine.torch.freezing import freeze
from convengine.torch.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from convengine.torch.override import override

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "explain",
    "freeze",
    "override",
]
