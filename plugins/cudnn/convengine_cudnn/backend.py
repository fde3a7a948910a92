"""What cuDNN offers for a problem: the engine configs that its heuristics list for this GPU."""

from __future__ import annotations

import os
from collections.abc import Iterator

from convengine.backend import (
    Candidate,
    DType,
    Handle,
    Kernel,
    Layout,
    Note,
    Problem,
    Tier,
    UnavailableError,
    UnsupportedError,
    gpu_for,
    source_digest,
)
from convengine_cudnn import constants as c
from convengine_cudnn import integers
from convengine_cudnn.constants import Descriptor, NumericalNote
from convengine_cudnn.context import context_for
from convengine_cudnn.graph import operation_graph
from convengine_cudnn.kernel import plan_kernel
from convengine_cudnn.layouts import layouts_of
from convengine_cudnn.library import library

_MAX_KNOBS = 16
_MAX_NOTES = 32
# Engines that generate a fused kernel compile in 0.6 to 3.1 s, and plain depthwise ones in 0.6 to 1.8 s.
_COMPILE_S = 1.0
_FUSION_COMPILE_S = 3.0
_NEVER = {NumericalNote.DOWN_CONVERTS_INPUTS, NumericalNote.REDUCED_PRECISION_SUMS}


class CudnnBackend:
    """The backend of cuDNN's engines, each with the knobs that its heuristics suggest."""

    name = "cudnn"
    device_type = "cuda"
    api_version = 1
    features = frozenset({"int8", "rounded_sums", "table"})
    adapting_s = 0.002

    def fingerprint(self, device: str) -> str:
        driver = gpu_for(device).driver  # Says what is missing where there is no GPU, before cuDNN can crash.
        if driver[0] < library().cuda:
            raise UnavailableError(
                f"cuDNN {library().release} is built for CUDA {library().cuda}, and the driver is for CUDA "
                f"{driver[0]}.{driver[1]}. Update the driver, or use a cuDNN for CUDA {driver[0]}"
            )
        override = os.environ.get("NVIDIA_TF32_OVERRIDE")  # It changes what engines do, process-wide.
        return f"cuDNN {library().release}, {source_digest(__package__)}" + (
            f", TF32 override {override}" if override else ""
        )

    def candidates(self, problem: Problem, tier: Tier) -> Iterator[Candidate]:
        modes = {Tier.FIRST: [c.HEURISTIC_A], Tier.FALLBACK: [c.HEURISTIC_FALLBACK]}
        if problem.encodings:  # For int32 sums, the only engine that works may be among the fallbacks.
            modes = {Tier.FIRST: [c.HEURISTIC_A, c.HEURISTIC_FALLBACK], Tier.FALLBACK: []}
        supported, seen = _supported(problem), set()
        for mode in modes[tier]:
            for candidate in _listed(supported, mode):
                if str(candidate) not in seen:
                    seen.add(str(candidate))
                    yield candidate

    def estimated_cost(self, problem: Problem) -> float:
        """Ranks it after kernels that are compiled for the shape, and before any others."""
        _supported(problem)
        return 2

    def adapt(self, problem: Problem, candidate: Candidate) -> Candidate:
        """The same engine and knobs. Building them tells whether they take these extents."""
        _supported(problem)
        return candidate

    def build(self, problem: Problem, candidate: Candidate) -> Kernel:
        if problem.encodings:
            convolution = self.build(integers.sums_problem(problem), candidate)
            return integers.requantized(problem, convolution, gpu_for(problem.device))
        cudnn = library()
        with context_for(problem.device).building() as target:
            index = int(candidate.name.removeprefix("engine").removesuffix("_jit"))
            graph = operation_graph(problem, target)
            engine = target.make(Descriptor.ENGINE, {c.ENGINE_GRAPH: graph, c.ENGINE_INDEX: index})
            notes = _notes(problem, engine)
            if notes is None or notes - candidate.notes or _compiles(engine) != bool(candidate.build_s):
                raise UnsupportedError(f"{candidate.name} computes in another way at these extents")
            knobs = [
                cudnn.make(Descriptor.KNOB, {c.KNOB_TYPE: int(name.removeprefix("k")), c.KNOB_VALUE: value})
                for name, value in candidate.params.items()
            ]
            config = cudnn.make(Descriptor.ENGINE_CONFIG, {c.CONFIG_ENGINE: engine, c.CONFIG_KNOBS: knobs})
            return plan_kernel(problem, target.make(Descriptor.PLAN, {c.PLAN_CONFIG: config}))


def _listed(problem: Problem, mode: int) -> Iterator[Candidate]:
    cudnn = library()
    with context_for(problem.device).building() as target:
        query = {c.HEURISTICS_GRAPH: operation_graph(problem, target), c.HEURISTICS_MODE: mode}
        heuristics = target.make(Descriptor.HEURISTICS, query)
        count = cudnn.count(heuristics, c.HEURISTICS_RESULTS)
        # Reading a config is slow, so they are yielded lazily: a search for a stored one stops early.
        for config in cudnn.descriptors(heuristics, c.HEURISTICS_RESULTS, Descriptor.ENGINE_CONFIG, count):
            if candidate := _candidate(problem, config):
                yield candidate


def _candidate(problem: Problem, config: Handle) -> Candidate | None:
    """The candidate for an engine config, or None if the config must not be used.

    It is named by the engine's index and its knobs, which unlike its rank are the same in every process.
    """
    cudnn = library()
    (engine,) = cudnn.descriptors(config, c.CONFIG_ENGINE, Descriptor.ENGINE, 1)
    notes, compiled = _notes(problem, engine), _compiles(engine)
    if notes is None or (compiled and _misleads_compiled_engines(problem)):
        return None
    if problem.dtype is DType.INT8 and not compiled:  # These accept a result in int32, and write nonsense.
        return None
    knobs = sorted(
        (cudnn.numbers(knob, c.KNOB_TYPE)[0], cudnn.numbers(knob, c.KNOB_VALUE)[0])
        for knob in cudnn.descriptors(config, c.CONFIG_KNOBS, Descriptor.KNOB, _MAX_KNOBS)
    )
    return Candidate(
        f"engine{cudnn.numbers(engine, c.ENGINE_INDEX)[0]}{'_jit' if compiled else ''}",
        {f"k{knob}": value for knob, value in knobs},
        notes,
        build_s=(_FUSION_COMPILE_S if problem.epilogue else _COMPILE_S) if compiled else 0,
    )


def _notes(problem: Problem, engine: Handle) -> frozenset[Note] | None:
    """An engine's notes, or None if it has one that no precision allows."""
    theirs = set(library().numbers(engine, c.ENGINE_NUMERICAL_NOTES, _MAX_NOTES))
    notes = {
        Note.TF32: problem.dtype is DType.FLOAT32 and NumericalNote.TENSOR_CORE in theirs,
        Note.INDIRECT: bool(theirs & {NumericalNote.FFT, NumericalNote.WINOGRAD}),
        Note.NONDETERMINISTIC: NumericalNote.NONDETERMINISTIC in theirs,
        Note.DROPS_NAN: bool(problem.epilogue.activation) and NumericalNote.KEEPS_NAN not in theirs,
    }
    return None if theirs & _NEVER else frozenset(note for note, applies in notes.items() if applies)


def _compiles(engine: Handle) -> bool:
    return c.RUNTIME_COMPILATION in library().numbers(engine, c.ENGINE_BEHAVIOUR_NOTES, _MAX_NOTES)


def _misleads_compiled_engines(problem: Problem) -> bool:
    """Whether the problem triggers a known bug of an engine that compiles its kernel at run time."""
    x_fits, w_fits, y_fits = (s.has_layout(Layout.CHANNELS_LAST) for s in (problem.x, problem.w, problem.y))
    return (
        # The one for depthwise layers pads both ends alike, and writes past its result.
        (problem.groups > 1 and _is_uneven(problem))
        # Those for few channels give NaNs at batches such as 1250 and 1251.
        or (problem.w.shape[1] > 1 and problem.kind.result != problem.kind.narrow)
        # Some treat a strided slice as a dense tensor, and go out of its bounds.
        or not all(spec.layout for spec in problem.tensors.values())
        # One crashes on row-major inputs if the result, with one position, fits channels-last too.
        or ((x_fits or y_fits) and not (x_fits and w_fits and y_fits))
        # One ignores the scale. No check can tell that from rounding if it is close to 1.
        or problem.epilogue.conv_scale != 1
    )


def _supported(problem: Problem) -> Problem:
    """The part of a problem that cuDNN computes. Raises UnsupportedError if it cannot."""
    if problem.encodings:
        return integers.sums_problem(problem)
    if len(problem.axes) == 1:
        raise UnsupportedError("cuDNN takes 2 or 3 spatial axes")
    if problem.epilogue and problem.dtype is DType.FLOAT64:
        raise UnsupportedError("cuDNN fuses in float32")
    for role, spec in problem.tensors.items():
        # Engines accept other orders of axes, and then read the weights as if they had one of these two.
        if not (spec.layout if role in ("w", "bias") else layouts_of(spec)):
            raise UnsupportedError(f"{role} has strides {spec.strides}, which cuDNN cannot read")
    if _is_uneven(problem) and problem.kind.result != problem.kind.narrow:
        raise UnsupportedError("some of cuDNN's backward engines go out of bounds when padding is uneven")
    if any(axis.evenest_after < 0 for axis in problem.axes):
        raise UnsupportedError("cuDNN has no output padding of a whole stride")
    return problem


def _is_uneven(problem: Problem) -> bool:
    return any(axis.evenest_after != axis.before for axis in problem.axes)
