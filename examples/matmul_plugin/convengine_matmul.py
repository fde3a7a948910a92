"""A whole backend: pointwise convolutions as NumPy matrix products. Rewrites supply the epilogue."""

import numpy as np

from convengine.backend import (
    Backend,
    Candidate,
    DType,
    Kernel,
    Kind,
    Operands,
    Problem,
    Tier,
    UnsupportedError,
    hookimpl,
)


class MatmulBackend:
    name = "matmul"
    device_type = "cpu"
    api_version = 1

    def fingerprint(self, device: str) -> str:
        return f"NumPy {np.__version__}"

    def candidates(self, problem: Problem, tier: Tier) -> list[Candidate]:
        pointwise = all((a.taps, a.stride, a.before, a.after) == (1, 1, 0, 0) for a in problem.axes)
        if problem.kind is not Kind.CONV or not pointwise or problem.groups > 1 or problem.epilogue:
            raise UnsupportedError("it takes plain forward convolutions with a filter of one element")
        if problem.dtype not in (DType.FLOAT32, DType.FLOAT64) or not (problem.x.layout and problem.y.layout):
            raise UnsupportedError("it takes dense float32 and float64")
        return [Candidate("numpy")] if tier is Tier.FIRST else []

    def build(self, problem: Problem, candidate: Candidate) -> Kernel:
        batch, channels = problem.x.shape[:2]

        def run(operands: Operands, workspace: int, stream: int) -> None:
            # In both dense layouts the spatial axes merge into one without a copy.
            x = problem.x.as_numpy(operands.x).reshape(batch, channels, -1)
            y = problem.y.as_numpy(operands.y).reshape(batch, -1, x.shape[2])
            np.matmul(problem.w.as_numpy(operands.w).reshape(-1, channels), x, out=y)

        return Kernel(run)


@hookimpl
def convengine_backends() -> list[Backend]:
    return [MatmulBackend()]
