"""The CPU's kernels for a graph's steps."""
