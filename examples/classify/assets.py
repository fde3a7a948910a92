"""The photograph, the weights and the class names."""

from __future__ import annotations

import json
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

MODEL = "timm/resnet18.a1_in1k"
CLASS_NAMES = "microsoft/resnet-50"
STAGE_CHANNELS = 64, 128, 256, 512

Weights = dict[str, NDArray[Any]]

# As the model was evaluated: the middle 95% at 224 x 224, with ImageNet's statistics.
_SIDE, _CROP = 224, 0.95
_MEAN, _STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def sample_photograph() -> Path:
    """A cat, which scikit-image ships."""
    return Path(str(resources.files("skimage") / "data" / "chelsea.png"))


def load_image(path: Path) -> NDArray[np.float32]:
    """[1, 3, 224, 224], channels-last in memory as pixels are."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGB")
    side = _CROP * min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    image = image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
    pixels = (np.asarray(image) / 255 - _MEAN) / _STD
    return np.asarray(pixels, np.float32)[None].transpose(0, 3, 1, 2)


def download() -> tuple[Weights, list[str]]:
    """The pretrained weights and the class names, from the Hugging Face cache if they are there."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from safetensors.numpy import load_file

    def fetch(repository: str, name: str) -> str:
        cached = try_to_load_from_cache(repository, name)
        if isinstance(cached, str):
            return cached
        get_hf_file_metadata(hf_hub_url(repository, name))  # Offline it fails at once; a download retries.
        return str(hf_hub_download(repository, name))

    labels = json.loads(Path(fetch(CLASS_NAMES, "config.json")).read_text(encoding="utf-8"))["id2label"]
    return load_file(fetch(MODEL, "model.safetensors")), [labels[str(index)] for index in range(len(labels))]


def _convolutions() -> Iterator[tuple[str, str, tuple[int, int, int, int]]]:
    """Each convolution's name, its batch norm's, and its weights' shape."""
    yield "conv1", "bn1", (64, 3, 7, 7)
    inputs = 64
    for stage, channels in enumerate(STAGE_CHANNELS, start=1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            yield f"{block}.conv1", f"{block}.bn1", (channels, inputs, 3, 3)
            yield f"{block}.conv2", f"{block}.bn2", (channels, channels, 3, 3)
            if inputs != channels:
                yield f"{block}.downsample.0", f"{block}.downsample.1", (channels, inputs, 1, 1)
            inputs = channels


def seeded() -> tuple[Weights, list[str]]:
    """Random weights under the pretrained ones' names, and numbers for class names."""
    random = np.random.default_rng(0)
    weights = {"fc.weight": random.normal(0, 512**-0.5, (1000, 512)), "fc.bias": np.zeros(1000)}
    for conv, norm, shape in _convolutions():
        weights[f"{conv}.weight"] = random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        weights |= {
            f"{norm}.{name}": random.uniform(0.8, 1.2, shape[0]) for name in ("weight", "running_var")
        }
        weights |= {f"{norm}.{name}": random.normal(0, 0.1, shape[0]) for name in ("bias", "running_mean")}
    return {name: array.astype(np.float32) for name, array in weights.items()}, [
        f"class {i}" for i in range(1000)
    ]


def folded(weights: Weights) -> dict[str, tuple[NDArray[Any], NDArray[Any]]]:
    """Each convolution's weights and bias, with its batch norm folded in."""
    result = {}
    for conv, norm, _ in _convolutions():
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        result[conv] = weights[f"{conv}.weight"] * scale[:, None, None, None], bias
    return result
