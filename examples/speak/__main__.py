"""`python -m examples.speak "Some text" out.wav`."""

import argparse
import os
import sys
import time
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import convengine as ce
import convengine.onnx as ceo
from examples.speak.voice import Voice, VoiceError

_PAUSE_S = 0.2  # After each sentence.


def _require_writable(path: Path) -> None:
    """Raises an OSError before any work is done, and leaves the path as it was."""
    existed = os.path.lexists(path)
    path.open("ab").close()
    if not existed:
        path.unlink()


def _write(path: Path, sound: NDArray[Any], sample_rate: int) -> None:
    """Writes samples between -1 and 1 as one channel of 16 bits."""
    with path.open("wb") as file, wave.open(file, "wb") as wav:
        wav.setnchannels(1)
        wav.setsampwidth(2)
        wav.setframerate(sample_rate)
        wav.writeframes(np.round(sound.clip(-1, 1) * 32767).astype(np.int16).tobytes())


def _speak(text: str, path: Path, config: ce.Config, explains: bool) -> None:
    voice = Voice.download()
    if not (sentences := voice.sentences(text)):
        sys.exit(f"error: the text {text!r} has nothing to pronounce")
    pause = np.zeros(round(_PAUSE_S * voice.sample_rate), np.float32)
    start = time.perf_counter()
    with ce.Engine(config) as engine:
        model = ceo.load(voice.file, engine)
        sounds = [np.ravel(model.run(None, feeds)[0]) for feeds in sentences]
        elapsed_s, stats = time.perf_counter() - start, engine.stats()
        sound = np.concatenate([part for each in sounds for part in (each, pause)])
        _write(path, sound, voice.sample_rate)
        if explains:
            print(model.explain())
    print(
        f"{path} has {len(sound) / voice.sample_rate:.1f} s of speech, made in {elapsed_s:.1f} s. "
        f"{stats.tunings} problems were tuned, in {stats.tuning_s:.1f} s, and {stats.recalls} recalled from "
        "earlier runs."
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.speak", description="Reads a text aloud")
    parser.add_argument("text", help="in English")
    parser.add_argument("wav", type=Path, help="the file to write")
    parser.add_argument("--config", type=Path, help="such as configs/cpu.toml (default: the environment's)")
    parser.add_argument("--explain", action="store_true", help="list the model's steps and their kernels")
    arguments = parser.parse_args(argv)
    if not arguments.text.strip():
        sys.exit("error: the text is empty")
    try:
        _require_writable(arguments.wav)
        config = ce.Config.load(arguments.config) if arguments.config else ce.Config.from_environment()
        _speak(arguments.text, arguments.wav, config, arguments.explain)
    except (OSError, UnicodeError, VoiceError, ce.ConvEngineError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
