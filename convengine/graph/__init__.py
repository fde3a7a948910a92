"""Whole networks: their nodes, the passes that optimise them, and their way to one list of steps."""
