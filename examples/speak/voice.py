"""The voice's files, and the model's inputs for a text."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

REPOSITORY = "rhasspy/piper-voices"
NAME = "en_US-ljspeech-medium"
_FILE = f"en/en_US/ljspeech/medium/{NAME}.onnx"

Feeds = dict[str, NDArray[Any]]


class VoiceError(Exception):
    """The voice cannot be fetched, or a library that it needs is not installed."""


def _fetch(name: str) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    cached = try_to_load_from_cache(REPOSITORY, name)
    if isinstance(cached, str):
        return Path(cached)
    get_hf_file_metadata(hf_hub_url(REPOSITORY, name))  # Offline it fails at once; a download retries.
    return Path(hf_hub_download(REPOSITORY, name))


@dataclass(frozen=True)
class Voice:
    """A Piper voice: its ONNX file, and the settings that are published beside it."""

    file: Path
    settings: dict[str, Any]

    @classmethod
    def download(cls) -> Voice:
        """The voice, from the Hugging Face cache if it is there."""
        try:
            file, settings = _fetch(_FILE), _fetch(f"{_FILE}.json")
        except Exception as error:  # The hub's client has many kinds, and all mean the same here.
            raise VoiceError(
                f"{NAME} cannot be fetched from {REPOSITORY} ({type(error).__name__})"
            ) from error
        return cls(file, json.loads(settings.read_text(encoding="utf-8")))

    @property
    def sample_rate(self) -> int:
        return int(self.settings["audio"]["sample_rate"])

    def sentences(self, text: str, noise: bool = True) -> list[Feeds]:
        """The model's inputs for each sentence that has a sound. Without noise, every run sounds the same."""
        try:
            # piper-tts brings espeak-ng along. Both are under the GPL, and convengine itself needs neither.
            from piper.phoneme_ids import phonemes_to_ids
            from piper.phonemize_espeak import EspeakPhonemizer
        except ImportError as error:
            raise VoiceError('the phonemes need piper-tts: pip install ".[examples]"') from error

        usual = self.settings["inference"]
        scales = usual["noise_scale"] * noise, usual["length_scale"], usual["noise_w"] * noise
        sentences = EspeakPhonemizer().phonemize(self.settings["espeak"]["voice"], " ".join(text.split()))
        all_ids = [
            phonemes_to_ids(phonemes, self.settings["phoneme_id_map"])
            for phonemes in sentences
            if any(phoneme.isalpha() for phoneme in phonemes)
        ]
        return [
            {
                "input": np.array([ids], np.int64),
                "input_lengths": np.array([len(ids)], np.int64),
                "scales": np.array(scales, np.float32),
            }
            for ids in all_ids
        ]
