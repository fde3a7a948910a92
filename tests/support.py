"""An independent float64 truth, on PyTorch, and ways to call the engine on any problem."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import convengine as ce
from convengine.ir.epilogue import DEFAULT_ALPHAS, DEFAULT_BETAS, Activation
from convengine.ir.notation import parse_problem
from convengine.ir.problem import split_padding
from convengine.ir.tensor import align_scratch
from convengine.plugin_api.kernel import Note, Operands
from convengine.testing.conformance import resolve, tally

ROOT = Path(__file__).parent.parent
BACKENDS = {"cpu": ("onednn", "simd"), "cuda:0": ("cudnn", "nvrtc")}  # The vendor's, and ours.

ACTIVATIONS = {
    None: lambda values, alpha, beta: values,
    "relu": lambda values, alpha, beta: F.relu(values),
    "relu6": lambda values, alpha, beta: F.relu6(values),
    "leaky_relu": lambda values, alpha, beta: F.leaky_relu(values, alpha),
    "elu": lambda values, alpha, beta: F.elu(values, alpha),
    "sigmoid": lambda values, alpha, beta: values.sigmoid(),
    "tanh": lambda values, alpha, beta: values.tanh(),
    "gelu": lambda values, alpha, beta: F.gelu(values),
    "silu": lambda values, alpha, beta: F.silu(values),
    # On a GPU, F.hardswish has its 1/6 in float32, whatever the type.
    "hardswish": lambda values, alpha, beta: values * F.relu6(values + 3) / 6,
    "hardsigmoid": lambda values, alpha, beta: (alpha * values + beta).clamp(0, 1),
    "mish": lambda values, alpha, beta: F.mish(values),
    "clip": lambda values, alpha, beta: values.clamp(alpha, beta),
    "gelu_tanh": lambda values, alpha, beta: F.gelu(values, approximate="tanh"),
}
CALL_ACTIVATIONS = [each for each in Activation if each is not Activation.PRELU]  # Only a graph poses that.


def engine(plugins=(), allocator=None, **fields):
    """One that keeps no file unless `cache` says so."""
    fields["cache"] = {"mode": "memory"} | fields.get("cache", {})
    return ce.Engine(ce.Config(**fields), allocator, plugins)


def stored_engine(plugins=(), allocator=None, **fields):
    return engine(plugins, allocator, **fields | {"cache": {"mode": "read_write"} | fields.get("cache", {})})


def passes(line):
    """A forward pass's line, and those of its two backward passes."""
    kind, rest = line.split(" ", 1)
    return [f"{kind}{suffix} {rest}" for suffix in ("", "_backward_data", "_backward_filter")]


def tightest_precision(notes):
    return "tf32" if Note.TF32 in notes else "standard" if Note.INDIRECT in notes else "strict"


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def _forward(problem, x, w):
    ends = [end for pair in reversed(problem.padding) for end in pair]
    geometry = {"stride": problem.stride, "dilation": problem.dilation, "groups": problem.groups}
    if not problem.kind.is_deconv:
        return getattr(F, f"conv{x.dim() - 2}d")(F.pad(x, ends), w, **geometry)
    whole = getattr(F, f"conv_transpose{x.dim() - 2}d")(x, w, **geometry)
    grown = F.pad(whole, [max(-end, 0) for end in ends])
    return F.pad(grown, [min(-end, 0) for end in ends])


@torch.enable_grad()
def truth(problem, tensors, device="cpu"):
    """The float64 result for tensors by role, and its largest magnitude before the activation."""
    given = {
        role: torch.as_tensor(tensor).detach().to(device, torch.float64) for role, tensor in tensors.items()
    }
    role, epilogue = problem.kind.result, problem.epilogue
    if role != "y":
        given[role] = torch.zeros(
            problem.result.shape, dtype=torch.float64, device=device, requires_grad=True
        )
        (result,) = torch.autograd.grad(_forward(problem, given["x"], given["w"]), given[role], given["y"])
        return result, result.abs().max()
    x, prologue, spatial = given["x"], problem.prologue, [None] * len(problem.axes)
    x = x * given["x_scale"][..., *spatial] if prologue.scale else x
    x = x + given["x_shift"][..., *spatial] if prologue.shift else x
    x = ACTIVATIONS[prologue.activation](x, prologue.alpha, prologue.beta)
    result = epilogue.conv_scale * _forward(problem, x, given["w"])
    result = result + epilogue.side_input_scale * given.get("side_input", 0)
    if epilogue.bias:
        result = result + given["bias"].reshape(-1, *[1] * len(problem.axes))
    if epilogue.slope:
        activated = F.prelu(result, given["slope"])
    else:
        activated = ACTIVATIONS[epilogue.activation](result, epilogue.alpha, epilogue.beta)
    return activated, max(result.abs().max(), activated.abs().max())


def arguments_of(problem):
    """Those of its function that are not arrays."""
    ends, extra = split_padding(problem)
    arguments = {
        "stride": problem.stride,
        "padding": ends,
        "dilation": problem.dilation,
        "groups": problem.groups,
    }
    if problem.kind.is_deconv:
        arguments["output_padding"] = extra
    if problem.kind.result != "y":
        return arguments | {f"{problem.kind.result}_shape": problem.result.shape}
    scalars = {
        name: getattr(problem.epilogue, name) for name in ("conv_scale", "side_input_scale", "activation")
    }
    for name, defaults in (("alpha", DEFAULT_ALPHAS), ("beta", DEFAULT_BETAS)):
        if problem.epilogue.activation in defaults:
            scalars[name] = getattr(problem.epilogue, name)
    return arguments | scalars


def assert_no_candidate_fails(backend, problem):
    """On every element, inside rewrites too. Returns how many passed."""
    needs_tf32 = problem.device != "cpu" and problem.dtype == "float32"  # For the tensor cores.
    tallies = [tally(resolve(backend), [problem], each) for each in ("standard", "tf32")[: 1 + needs_tf32]]
    faults = [f"{trial.name}: {trial.reason}" for each in tallies for _, trial in each.faults]
    assert not faults, "\n".join((str(problem), *faults))
    return tallies[-1].passed


class Case:
    """A problem's line, with seeded PyTorch tensors laid out as it says."""

    def __init__(self, line, device="cpu", seed=0):
        self.problem = problem = parse_problem(line, device)
        generator = torch.Generator().manual_seed(seed)
        self.tensors = {}
        for role, spec in problem.tensors.items():
            shift = spec.alignment % 16 // spec.dtype.itemsize if device != "cpu" else 0
            scale = problem.terms**-0.5 if role == problem.kind.inputs[1] and problem.terms else 1
            values = torch.randn(spec.span_bytes // spec.dtype.itemsize + shift, generator=generator) * scale
            memory = values.to(device, getattr(torch, spec.dtype))
            self.tensors[role] = memory.as_strided(spec.shape, spec.strides, shift)
        self.out = self.tensors.pop(problem.kind.result)
        self.operands = [self.tensors[role] for role in problem.kind.inputs]

    @property
    def arguments(self):
        return arguments_of(self.problem) | self.extras | {"out": self.out}

    @property
    def extras(self):
        return {role: self.tensors[role] for role in ("bias", "side_input") if role in self.tensors}

    def _operands(self, engine):
        first, second = self.operands
        return first, engine.prepack(second) if self.problem.prepacked else second

    def run_kernel(self, kernel):
        """Runs a kernel as a graph does, which also serves the problems that no call can pose."""
        scratch = [
            torch.empty(n + 256, dtype=torch.uint8)
            for n in (kernel.workspace_bytes, kernel.packing.nbytes if kernel.packing else 0)
        ]
        workspace, packed = (align_scratch(each.data_ptr()) for each in scratch)
        addresses = {role: tensor.data_ptr() for role, tensor in self.tensors.items()}
        if kernel.packing:
            kernel.packing.run(addresses["w"], packed, 0)
        self.out.fill_(float("nan") if self.out.is_floating_point() else 55)
        kernel.run(Operands(**addresses, y=self.out.data_ptr(), packed=packed), workspace, 0)
        return self.out

    def plan(self, engine):
        return engine.plan(str(self.problem.kind), *self._operands(engine), **self.arguments)

    def run(self, engine):
        self.out.fill_(float("nan"))
        return getattr(engine, self.problem.kind)(*self._operands(engine), **self.arguments)

    def check(self, result, precision="standard"):
        expected, magnitude = truth(self.problem, self.tensors)
        assert result.shape == expected.shape
        gap = (result.cpu().double() - expected).abs().max()
        assert gap <= ce.testing.tolerance(self.problem.dtype, precision, self.problem.terms) * magnitude

    def run_and_check(self, engine):
        self.check(self.run(engine), engine.config.precision)


def assert_conv(result, x, w, **geometry):
    """For a plain forward call with even padding."""
    x, w, result = (
        torch.as_tensor(np.array(a, np.float64)) if isinstance(a, np.ndarray) else a for a in (x, w, result)
    )
    expected = getattr(F, f"conv{x.dim() - 2}d")(x.double(), w.double(), **geometry)
    assert result.shape == expected.shape
    assert (result.double() - expected).abs().max() <= 5e-5 * expected.abs().max()


def start_python(code, *arguments, env=None):
    path = os.pathsep.join(
        filter(None, [(env or {}).get("PYTHONPATH"), str(ROOT), os.environ.get("PYTHONPATH")])
    )
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, env=os.environ | (env or {}) | {"PYTHONPATH": path}, **pipes)


def finish(process, status=0):
    """What it printed. A hang is a failure."""
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out


def run_python(code, *arguments, env=None, status=0):
    return finish(start_python(code, *arguments, env=env), status)
