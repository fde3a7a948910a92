"""Quantizes an ONNX file with ONNX Runtime's static quantizer, and computes what the result means."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray


def quantize(
    source: Path, target: Path, samples: Iterable[NDArray[Any]], form: str = "QDQ", **options: Any
) -> None:
    """Calibrates on samples of the input "x". By default: uint8, and a scale for each filter."""
    from onnxruntime import quantization

    feeds = ({"x": x} for x in samples)
    reader: Any = type(
        "Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)}
    )()
    defaults = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    logging.disable(logging.WARNING)  # It gives advice on the root logger.
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            folded, whole = Path(folder, "folded.onnx"), Path(folder, "whole.onnx")
            quantization.quant_pre_process(source, folded, skip_symbolic_shape=True)
            form = quantization.QuantFormat[form]
            quantization.quantize_static(folded, whole, reader, quant_format=form, **defaults | options)
            whole.replace(target)
    finally:
        logging.disable(logging.NOTSET)


def meaning(file: Path, x: NDArray[Any]) -> list[NDArray[Any]]:
    """The outputs from each node as it stands. Between quantize and dequantize pairs, that is in floats."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3  # It warns of each initializer that the quantizer has left unused.
    options.add_session_config_entry("session.x64quantprecision", "1")
    outputs: list[NDArray[Any]] = onnxruntime.InferenceSession(file, options).run(None, {"x": x})
    return outputs
