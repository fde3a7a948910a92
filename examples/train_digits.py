"""Trains a small network on scikit-learn's 1,797 images of digits, on one device or many.

python -m examples.train_digits
torchrun --standalone --nproc-per-node 2 -m examples.train_digits --compile
"""

from __future__ import annotations

import argparse
import json
import os
from typing import Any, cast

import torch

# Before there is a process group. PyTorch would import it later, and its default arguments would then hold
# the group past `destroy_process_group`, where a gloo thread that is still at work aborts the exit.
import torch.distributed.nn
from sklearn.datasets import load_digits
from torch import distributed, nn

import convengine as ce
import convengine.torch as cet

BATCH = 32  # For each rank.


def network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride, groups in ((1, 16, 1, 1), (16, 16, 1, 16), (16, 32, 2, 1)):
        layers += (
            nn.Conv2d(inputs, outputs, 3, stride, 1, groups=groups, bias=False),
            nn.BatchNorm2d(outputs),
            nn.SiLU(),
        )
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))


def train(
    epochs: int,
    device: str = "cpu",
    converted: bool = True,
    engine: ce.Engine | None = None,
    compiled: bool = False,
) -> list[float]:
    """This rank's mean loss in each epoch."""
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device=device)
    labels = torch.tensor(digits.target, device=device)
    model = network().to(device)
    if compiled:
        model = cast(
            nn.Module, torch.compile(model, backend="convengine", options={"engine": cast(Any, engine)})
        )
    elif converted:
        cet.convert(model, engine)
    rank, ranks = 0, 1
    if distributed.is_initialized():
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
        model = nn.parallel.DistributedDataParallel(model)

    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), []
    steps = len(labels) // (ranks * BATCH)
    for _ in range(epochs):
        total = torch.zeros((), device=device)
        for batch in torch.randperm(len(labels))[: steps * ranks * BATCH].view(steps, ranks, BATCH)[:, rank]:
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        losses.append(total.item() / steps)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.train_digits")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--compile", action="store_true", help="fuse the norms too, through torch.compile")
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" in os.environ:
        distributed.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    engine = ce.default_engine()
    losses = train(arguments.epochs, arguments.device, engine=engine, compiled=arguments.compile)
    stats = engine.stats()
    # In one write, so that the ranks' lines do not mix.
    print(json.dumps({"losses": losses, "tunings": stats.tunings, "recalls": stats.recalls}) + "\n", end="")
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
