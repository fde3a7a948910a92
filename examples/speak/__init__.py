"""Reads a text aloud into a WAV file, with a Piper voice that convengine.onnx runs."""
