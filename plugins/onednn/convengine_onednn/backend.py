"""What oneDNN offers for a problem: each implementation, in each layout that it takes."""

from __future__ import annotations

from dataclasses import replace

from convengine.backend import (
    Candidate,
    DType,
    Epilogue,
    Kernel,
    Layout,
    Note,
    Problem,
    Tier,
    UnsupportedError,
    source_digest,
)
from convengine_onednn import costs, descriptors, quantization
from convengine_onednn.denylist import reason_to_deny
from convengine_onednn.kernel import build_kernel
from convengine_onednn.library import DATA_TYPES, ISA_AVX512_BF16, ISA_AVX512_FP16, library

_NATIVE_ISAS = {DType.BFLOAT16: ISA_AVX512_BF16, DType.FLOAT16: ISA_AVX512_FP16}
_MAX_SAMPLE_BYTES = 2**31  # The kernels keep offsets within a sample in 32 bits.
_MAX_STEP = 2**15  # And they multiply strides and padding in 32 bits.
_MAX_ELEMENTS = 2**31  # They count samples and work items in 32 bits too.
_MAX_ROW = 2**20  # Just to describe a brgemm kernel can take 60 µs a column, if the window is wider than 3.


class OneDnnBackend:
    """The backend of oneDNN's primitives, with a candidate for each implementation and layout."""

    name = "onednn"
    device_type = "cpu"
    api_version = 1
    features = frozenset({"hardswish", "hardsigmoid", "mish", "clip", "gelu_tanh", "int8", "rounded_sums"})

    def fingerprint(self, device: str) -> str:
        return f"oneDNN {library().release}, ISA {library().isa:#x}, {source_digest(__package__)}"

    def candidates(self, problem: Problem, tier: Tier) -> list[Candidate]:
        _require_support(problem)
        width = problem.axes[-1]
        last_resort = problem.kind.result != "w" and width.wide > _MAX_ROW and width.window > 3
        if last_resort and tier is not Tier.FALLBACK:
            raise UnsupportedError(f"rows of over {_MAX_ROW:,} can take it minutes, so it is a fallback")
        epilogue = problem.epilogue
        notes = frozenset([Note.DROPS_NAN] if epilogue.activation else [])
        # The deconvolution primitive applies its bias and post-ops in plain C++, an element at a time.
        separable = (
            problem.kind.is_deconv and epilogue and not epilogue.side_input and epilogue.conv_scale == 1
        )
        separable = separable and not problem.encodings
        placements: list[dict[str, str]] = [{"epilogue": "after"}, {}] if separable else [{}]
        found: list[Candidate] = []
        reasons: list[str] = []
        for placement in placements:
            for name, layout in _implementations(_fused_part(problem, bool(placement)), reasons):
                if reason := reason_to_deny(problem, name):
                    reasons.insert(0, reason)
                elif (last_resort or "ref" in name) == (tier is Tier.FALLBACK):
                    # The library keeps every brgemm kernel that it has ever generated.
                    leaks = [Note.LEAKS] if "brg" in name else []
                    found.append(Candidate(name, {"layout": layout} | placement, notes.union(leaks)))
        if reasons and not found:
            raise UnsupportedError(reasons[0])
        found = [
            replace(each, notes=each.notes | {Note.UNLIKELY})
            if costs.is_outdone(problem, each, found)
            else each
            for each in found
        ]
        return sorted(found, key=lambda candidate: "gemm:" in candidate.name)

    def estimated_cost(self, problem: Problem) -> float:
        """Its time over that of a direct sum in float32 at the processor's peak, where it may lead."""
        return costs.estimated_cost(problem, library().isa)

    def build(self, problem: Problem, candidate: Candidate) -> Kernel:
        after = "epilogue" in candidate.params
        layout = str(candidate.params["layout"])
        for name, descriptor in descriptors.implementations(_fused_part(problem, after), layout):
            if name == candidate.name:
                return build_kernel(problem, descriptor, after)
        raise UnsupportedError(f"oneDNN no longer offers {candidate}")


def _fused_part(problem: Problem, epilogue_after: bool) -> Problem:
    return replace(problem, epilogue=Epilogue()) if epilogue_after else problem


def _implementations(problem: Problem, reasons: list[str]) -> list[tuple[str, str]]:
    """Each name with a layout of the activations, the likeliest first. Refusals are added to `reasons`."""
    found: dict[tuple[str, str], str] = {}
    for layout in (str(Layout.CHANNELS_LAST), str(Layout.ROW_MAJOR), descriptors.ANY):
        try:
            for name, descriptor in descriptors.implementations(problem, layout):
                # Left to choose, an implementation may take a named layout, which is no new candidate.
                taken = descriptors.layout_taken(problem, descriptor) if layout == descriptors.ANY else layout
                found.setdefault((name, taken), layout)
        except UnsupportedError as error:
            reasons.append(str(error))
    return [(name, layout) for (name, _), layout in found.items()]


def _require_support(problem: Problem) -> None:
    if problem.dtype not in DATA_TYPES:
        raise UnsupportedError(f"oneDNN has no {problem.dtype} on a CPU")
    if problem.encodings:
        quantization.require_support(problem)
    needed = _NATIVE_ISAS.get(problem.dtype, 0)
    if library().isa & needed != needed:
        raise UnsupportedError(f"this CPU has no {problem.dtype} arithmetic")
    if len(problem.axes) == 1:
        raise UnsupportedError("1-D problems have fewer kernels than the same as 2-D")
    for role, spec in problem.tensors.items():
        if not spec.is_nested or (role == "bias" and spec.layout is None):
            raise UnsupportedError(f"{role} has strides {spec.strides}, which oneDNN cannot read")
        if (
            spec.span_bytes - (role != "w") * (spec.shape[0] - 1) * spec.strides[0] * spec.dtype.itemsize
            >= _MAX_SAMPLE_BYTES
        ):
            raise UnsupportedError(f"one sample of {role} spans 2 GiB or more")
        if spec.size >= _MAX_ELEMENTS:
            raise UnsupportedError(f"{role} has 2^31 elements or more")
    if any(max(axis.stride, axis.dilation, axis.before) >= _MAX_STEP for axis in problem.axes):
        raise UnsupportedError(f"stride, dilation and padding must be below {_MAX_STEP}")
