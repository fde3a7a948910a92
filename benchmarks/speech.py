"""A Piper voice on sentences that each have a new length: convengine.onnx beside ONNX Runtime."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import convengine as ce
from benchmarks.sessions import ONNX_RUNTIME, onnx_runtime_session
from convengine.cli.output import Output
from convengine.planning.report import format_seconds
from examples.speak.voice import NAME, Feeds, Voice, VoiceError

_MAX_ERROR = 2e-3  # Relative to the norm of the sentence's samples.

# The first sentence is the warm-up.
_TEXT = """
    The ferry leaves the harbour at seven, and reaches the island before noon.
    Please close the gate.
    A heron stood in the shallows for most of the morning, and nobody on the bank saw it move.
    Turn left at the second bridge.
    The library will stay open until nine on weekdays during the winter.
    When the rain had stopped, we carried the chairs back into the garden and finished our lunch there.
    Is this seat taken?
    Her grandfather repaired clocks in a narrow shop behind the market square.
    Stir the sauce over a low flame until it coats the back of a spoon.
    The next train to the airport is running about twelve minutes late, because of a fault with a signal.
    Nobody had told the cook.
    They measured the field twice, and came to a different answer each time.
    Snow is expected on the higher roads tonight.
    By the end of the summer the river was so low that the children could walk across it to the old mill.
    Your parcel has been left with a neighbour at number forty.
    Good morning.
    The committee thanked the speaker, and moved on to the question of the leaking roof.
    Which of these keys opens the cellar door?
    Two lamps were still burning in the upper windows when the coach came down the hill into the village.
    Keep the receipt in case the shoes do not fit him.
    It was the last apple on the tree, and too high to reach.
"""


class _Stream(NamedTuple):
    warm_up_s: float
    total_s: float
    sounds: list[NDArray[Any]]


def _speak(model: Any, sentences: Sequence[Feeds]) -> _Stream:
    """Runs each sentence once, back to back, so that work on a side's other threads counts against it."""
    start = time.perf_counter()
    model.run(None, sentences[0])
    warm = time.perf_counter()
    sounds = [model.run(None, feeds)[0] for feeds in sentences[1:]]
    return _Stream(warm - start, time.perf_counter() - warm, sounds)


def _require_agreement(ours: _Stream, theirs: _Stream) -> None:
    for number, (sound, expected) in enumerate(zip(ours.sounds, theirs.sounds, strict=True), start=1):
        if sound.shape != expected.shape:
            raise AssertionError(f"sentence {number}: the shapes are {sound.shape} and {expected.shape}")
        error = np.linalg.norm(sound - expected) / np.linalg.norm(expected)
        if not error <= _MAX_ERROR:
            raise AssertionError(f"sentence {number}: the results differ by {error:.1e}")


def _of_new_lengths(sentences: Sequence[Feeds]) -> list[Feeds]:
    by_length: dict[int, Feeds] = {}
    for feeds in sentences:
        by_length.setdefault(feeds["input"].size, feeds)
    return list(by_length.values())


def run(output: Output) -> dict[str, object]:
    try:
        voice = Voice.download()
        sentences = _of_new_lengths(voice.sentences(_TEXT, noise=False))
    except VoiceError as error:
        output.line(f"\nSpeech is left out: {error}")
        return {}
    import convengine.onnx as ceo

    # A length is new only once, so the sides cannot take turns. The peer goes before us and after us.
    threads = torch.get_num_threads()
    before = _speak(onnx_runtime_session(voice.file, threads), sentences)
    with (
        tempfile.TemporaryDirectory() as folder,
        ce.Engine(ce.Config(cache={"path": Path(folder, "selections.db")})) as engine,
    ):
        ours = _speak(ceo.load(voice.file, engine), sentences)
    after = _speak(onnx_runtime_session(voice.file, threads), sentences)
    _require_agreement(ours, before)

    sides = {"convengine": [ours], ONNX_RUNTIME: [before, after]}
    warm_up_s = {side: statistics.mean(each.warm_up_s for each in runs) for side, runs in sides.items()}
    total_s = {side: statistics.mean(each.total_s for each in runs) for side, runs in sides.items()}
    speedup = total_s[ONNX_RUNTIME] / ours.total_s
    sound_s = sum(sound.size for sound in ours.sounds) / voice.sample_rate
    columns = "", *sides, f"over {ONNX_RUNTIME}"
    rows = [
        ("the warm-up sentence", *map(format_seconds, warm_up_s.values()), ""),
        (f"{len(ours.sounds)} of new lengths", *map(format_seconds, total_s.values()), f"{speedup:.2f}x"),
    ]
    output.line(f"\n{sound_s:.0f} s of speech by Piper's {NAME} on {threads} CPU threads, float32")
    output.table(columns, rows, right=columns[1:])
    return {"sound_s": sound_s, "warm_up_s": warm_up_s, "total_s": total_s, "speedup": speedup}
