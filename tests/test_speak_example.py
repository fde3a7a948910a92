"""The speech example writes speech, and refuses bad input before it does any work."""

import wave

import numpy as np
import pytest

from examples.speak import __main__ as speak
from examples.speak.voice import Voice, VoiceError
from tests.support import run_python


@pytest.mark.long
def test_without_pytorch_the_example_writes_a_womans_voice_at_a_natural_pace(tmp_path):
    text = "We were away a year ago. Now we all live near a yellow mill."
    try:
        Voice.download().sentences(text)
    except VoiceError as error:
        pytest.skip(str(error))
    code = """
        import sys
        sys.modules["torch"] = None
        from examples.speak.__main__ import main
        main(sys.argv[1:])
    """
    run_python(code, text, tmp_path / "out.wav", env={"CONVENGINE_SELECTION": "heuristic"})
    with wave.open(str(tmp_path / "out.wav")) as wav:
        rate = wav.getframerate()
        assert (wav.getnchannels(), wav.getsampwidth(), rate) == (1, 2, 22050)
        sound = np.frombuffer(wav.readframes(wav.getnframes()), np.int16) / 32768
    assert 1.5 < len(text.split()) / (len(sound) / rate) < 5  # Words a second.

    # Nearly every sound of this text is voiced, so a loud frame repeats itself at the voice's pitch.
    frames = sound[: len(sound) // 1024 * 1024].reshape(-1, 1024)
    loud = frames[frames.std(1) > 0.02]
    assert len(loud) > 0.4 * len(frames)
    correlations = np.fft.irfft(np.abs(np.fft.rfft(loud, 2048)) ** 2)
    lags = np.arange(rate // 500, rate // 70)
    likeness = correlations[:, lags] / correlations[:, :1]
    assert np.median(likeness.max(1)) > 0.5
    assert 150 < np.median(rate / lags[likeness.argmax(1)]) < 300


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [(" ", "out.wav", "the text is empty"), ("Hello.", "missing/out.wav", "No such file.*missing/out.wav")],
)
def test_the_example_names_bad_input_and_writes_nothing(text, name, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        speak.main([text, str(tmp_path / name)])
    assert not list(tmp_path.iterdir())
