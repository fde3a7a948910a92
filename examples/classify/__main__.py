"""`make run`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

import convengine as ce
from examples.classify import assets
from examples.classify.resnet import ResNet18


def _weights(console: Console) -> tuple[assets.Weights, list[str]]:
    try:
        return assets.download()
    except Exception as error:  # The hub's client has many kinds, and all mean the same here.
        console.print(
            f"No network, or no access to {assets.MODEL} ({type(error).__name__}). "
            "The same layers run on seeded weights, so the classes mean nothing."
        )
        return assets.seeded()


def _table(*titles: str) -> Table:
    """The last column holds numbers."""
    columns = [Column(title, overflow="fold") for title in titles[:-1]]
    return Table(*columns, Column(titles[-1], justify="right", no_wrap=True), box=None, pad_edge=False)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.classify", description="Classifies a photograph")
    parser.add_argument("image", type=Path, nargs="?", default=assets.sample_photograph())
    parser.add_argument("--config", type=Path, help="such as configs/cuda.toml (default: the environment's)")
    arguments = parser.parse_args(argv)
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200)
    try:
        image = assets.load_image(arguments.image)
        engine = ce.Engine(
            ce.Config.load(arguments.config) if arguments.config else ce.Config.from_environment()
        )
    except (OSError, ce.ConvEngineError) as error:
        sys.exit(f"error: {error}")
    weights, class_names = _weights(console)
    network = ResNet18(engine, weights)

    with Progress(console=console, auto_refresh=False) as progress:
        task = progress.add_task("Tuning", total=len(network.layers))
        logits = network(image, lambda name: progress.update(task, advance=1, refresh=True))[0]

    odds = np.exp(logits - logits.max())
    classes = _table(f"{arguments.image.name} shows", "probability")
    for index in np.argsort(-logits)[:5]:
        classes.add_row(class_names[index], f"{odds[index] / odds.sum():.1%}")
    layers, total_s = _table("layer", "backend", "algorithm", "time"), 0.0
    for name, layer in network.layers.items():
        assert layer.plan
        total_s += (seconds := layer.seconds())
        algorithm = " > ".join((*layer.plan.rewrites, layer.plan.algorithm))
        layers.add_row(name, layer.plan.backend, algorithm, f"{seconds * 1e3:.3f} ms")
    console.print("", classes, "", layers)
    stats = engine.stats()
    console.print(
        f"\nThe convolutions take {total_s * 1e3:.2f} ms on {engine.device}. {stats.tunings} problems were "
        f"tuned, in {stats.tuning_s:.1f} s, and {stats.recalls} recalled from earlier runs."
    )


if __name__ == "__main__":
    main()
