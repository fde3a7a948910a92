"""From a Problem to the kernel that computes it: autotuning, and the cache of its results.

The Planner first looks for a stored Selection, the problem's own or a similar problem's. Failing that, a
Search runs a Contest: the candidates of the backends and the rewrites are built, checked against the Oracle,
and timed on the Profiler's buffers, in the order of a Schedule. The winner comes back as a Program.
"""
