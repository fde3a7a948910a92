"""Calls a plan from C, on a thread that Python knows nothing of."""
