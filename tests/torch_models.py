"""Small PyTorch models, and ways to look at what was captured of them."""

import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from benchmarks.checks import calibrated, require_same_output
from convengine.torch.visits import recording


class Centred(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias, padding=1)


def mixed_model():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        Centred(8, 8, 3),
        nn.ConvTranspose2d(8, 4, 3, stride=2, output_padding=1, groups=2),
        nn.BatchNorm2d(4),
        nn.LeakyReLU(0.3),
    )


class Block(nn.Module):
    """A convolution and a norm of four channels, which `body` uses as it likes."""

    def __init__(self, body=lambda m, x: m.norm(m.conv(x)).relu()):
        super().__init__()
        self.body, self.kept, self.gain = body, [], 1.0
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4, eps=0.1)
        calibrated(self.norm, 2 * torch.randn(3, 4, 6, 6) + 1)
        self.register_buffer("state", torch.zeros(1, 4, 1, 1))
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.body(self, x)


def step(model, x):
    y = model(x)
    return y, *torch.autograd.grad(y.square().mean(), list(model.parameters()))


def close(found, expected, **options):
    assert_close(found, expected, **{"rtol": 1e-3, "atol": 1e-4} | options)


def assert_same_network(ours, stock, x):
    """By a measure that an output which ignores its input would fail."""
    with torch.no_grad():
        found, expected, other = ours(x.clone()), stock(x.clone()), stock(-x)
    assert found.shape == expected.shape
    require_same_output("the network", found, expected, expected, other)
    assert_close(found, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def visits_of(model, *inputs):
    """The captured graphs that a frozen model ran last or, given inputs, that a compiled one runs."""
    if not inputs:
        return model.forward.__self__.trip.visits
    with recording() as seen:
        model(*inputs)
    return seen


def left_to_pytorch(visits):
    """The operations, but for views."""
    assert visits
    return {name for visit in visits for name, reason in visit.folded.left if reason != "it is a view"}


def steps_of(visits):
    return [step.operation for visit in visits for run in visit.folded.runs for step in run.graph._report()]


class Shared(nn.Module):
    """A convolution that is called with two norms, a Linear layer on pixels, and an unused layer."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU())
        self.sharedConv, self.unused, self.linear = (
            nn.Conv2d(4, 4, 3, padding=1),
            nn.Conv2d(1, 1, 1),
            nn.Linear(4, 5),
        )
        self.norms = nn.ModuleList([nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.BatchNorm2d(4)])

    def forward(self, x):
        x = self.stem(x)
        for norm in list(self.norms)[:2]:
            x = norm(self.sharedConv(x)).relu()
        return self.linear(self.norms[2](x).permute(0, 2, 3, 1))


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.conv, self.norm = Shared(), nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)

    def forward(self, x, gain=1):
        return self.inner(self.norm(self.conv(x))) * gain
