"""What released pickles of frozen models name, to trace their graphs again as they load."""

from __future__ import annotations

from torch import fx


class Tracer(fx.Tracer):
    """An FX tracer that takes buffers for inputs, and not for constants."""

    proxy_buffer_attributes = True
