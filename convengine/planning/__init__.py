"""From a Problem to the kernel that computes it: the contest, and the memory of its results."""
