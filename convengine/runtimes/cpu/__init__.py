"""The Runtime of the host's processors."""
