"""convengine inside JAX. docs/frameworks.md describes it."""

from convengine.jax.functions import conv, deconv

__all__ = ["conv", "deconv"]
