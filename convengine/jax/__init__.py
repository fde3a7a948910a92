"""convengine inside JAX. docs/jax.md describes it."""

from convengine.jax.functions import conv, deconv
from convengine.jax.general import conv_general_dilated

__all__ = ["conv", "conv_general_dilated", "deconv"]
