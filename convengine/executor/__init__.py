"""Runs kernels. A plain launch and a rewrite are both a list of steps over one table of addresses."""

from convengine.executor.step_list import Address, Native, Run, StepList, chain, native_run

__all__ = ["Address", "Native", "Run", "StepList", "chain", "native_run"]
