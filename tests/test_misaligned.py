"""Operands at any byte, as weights are that a library maps from a file."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import convengine as ce
import convengine.torch as cet
from tests.fakes import Algorithm, FakeBackend
from tests.support import Case, assert_conv, engine, normal
from tests.test_arrays import DLPackOnly, InterfaceOnly, misaligned


def shifted(tensor, offset):
    """The same values and strides, `offset` bytes past an aligned address."""
    memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    moved = torch.cat([memory.new_zeros(offset), memory])
    storage = torch.from_dlpack(moved[offset:]).untyped_storage()
    result = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    assert result.data_ptr() % result.element_size()
    return result


@pytest.mark.parametrize(
    ("line", "roles"),
    [
        ("conv x=2x8x6x7 w=4x8x3x3 bias side_input channels_last", ["w"]),
        ("conv x=2x8x6x7 w=4x8x3x3 bias side_input activation=relu", ["x", "w", "bias", "side_input"]),
        ("deconv float64 x=2x8x6x6/1152,144,24,2 w=8x4x3x3 prepacked", ["x", "w"]),
        ("conv_backward_data float16 x=2x8x9 w=4x8x3", ["y"]),
        ("conv_backward_filter x=2x8x6x7 w=4x8x3x3", ["x", "y"]),
    ],
)
def test_every_input_of_every_pass_may_start_at_any_byte(line, roles, device):
    case, own = Case(line, device), engine(selection="heuristic")
    plan, itemsize = case.plan(own), case.out.element_size()
    for offset in sorted({1, itemsize - 1, 5 * itemsize // 2 | itemsize // 2}):
        tensors = case.tensors | {role: shifted(case.tensors[role], offset) for role in roles}
        first, second = (tensors[role] for role in case.problem.kind.inputs)
        second = own.prepack(second) if case.problem.prepacked else second
        extras = {role: tensors[role] for role in case.extras}
        for _ in range(3):  # The later calls take the warm path.
            case.out.zero_()
            case.check(getattr(own, case.problem.kind)(first, second, **case.arguments | extras))
            case.check(plan(first, second, **extras))
    assert (own.stats().rankings, own.stats().realignments > 0) == (1, True)


@pytest.mark.parametrize("wrap", [DLPackOnly, InterfaceOnly])
def test_so_may_those_of_other_libraries(wrap, device):
    x, w = (torch.from_numpy(normal(*shape)).to(device) for shape in ((2, 4, 8, 8), (6, 4, 3, 3)))
    own = engine(selection="heuristic")
    assert_conv(own.conv(x, wrap(shifted(w, 2))), x, w)
    assert_conv(own.conv(x, own.prepack(wrap(shifted(w, 3)))), x, w)


def test_a_kernel_sees_only_aligned_addresses_and_a_plan_counts_the_copy():
    def insist(problem, arrays, workspace):
        assert all(array.flags.aligned for array in arrays.values())
        ce.reference.compute(problem, arrays)

    own = engine([FakeBackend(only=Algorithm(fault=insist, workspace=1000))], backends=["fake"])
    x, w = normal(1, 4, 9, 9), misaligned(normal(8, 4, 3, 3))[::-1, :, ::-1]
    plan = own.plan("conv", x, w)
    assert plan.workspace_bytes > 1000 + w.nbytes
    memory = np.zeros(plan.workspace_bytes + 512, np.uint8)
    assert_conv(plan(x, w, workspace=memory[: plan.workspace_bytes]), x, w)
    assert not memory[plan.workspace_bytes :].any()


def test_an_out_must_be_aligned(device):
    x = torch.ones(1, 1, 3, device=device)
    with pytest.raises(ce.ArgumentError, match="out is read-only, misaligned"):
        ce.conv(x, x, out=shifted(torch.ones(1, 1, 1, device=device), 2))


def test_a_model_with_mapped_weights_trains_on_the_engine_and_says_once_what_it_costs(caplog):
    stock, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ConvTranspose2d(8, 2, 2)), torch.randn(2, 3, 7, 7)
    own = engine(selection="heuristic")
    model = copy.deepcopy(stock)
    for parameter in model.parameters():
        parameter.data = shifted(parameter.data, 2)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    cet.convert(model, own)
    for _ in range(2):  # The second step must see the first one's update.
        for each in (stock, model):
            each(x).square().mean().backward()
            torch.optim.SGD(each.parameters(), 0.5).step()
        assert_close(model.state_dict(), stock.state_dict())
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    assert (own.stats().rankings, own.stats().realignments, own.stats().handbacks) == (5, 3, 0)
    assert caplog.text.count("each call copies it") == 1
    assert_close(cet.freeze(model, x, own)(x), stock(x))


def test_a_plan_counts_a_misaligned_operand_that_it_was_not_made_with():
    x, w, own = normal(1, 4, 6, 6), normal(4, 4, 3, 3), engine()
    assert_conv(own.plan("conv", x, w)(x, misaligned(w)), x, w)
    assert own.stats().realignments == 1
