"""Plumbing that knows nothing of convolution: files, limits, locks, exits and interrupts."""
