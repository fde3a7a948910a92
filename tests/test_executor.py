"""Lists of steps, in C and in the Python that stands in for it."""

import ctypes
from ctypes import c_void_p

import pytest

import convengine as ce
from convengine.backend import Candidate, Kernel, Operands, address_of, chain, native_run
from convengine.executor import step_list
from convengine.executor.step_list import RUN_FUNCTION, Status
from tests.fakes import Anything
from tests.support import assert_conv, engine, normal

OPERANDS = Operands(x=1000, w=2000, y=3000, bias=4000)


@pytest.fixture(autouse=True, params=["in C", "in Python"])
def executor(request, monkeypatch):
    if request.param == "in Python":
        monkeypatch.setattr(step_list, "extension", None)


def native(body, context=b"", check=None):
    """A native kernel, whose body gets its context's address, its operands, its workspace and its stream."""

    def run(context, table, workspace, stream):
        operands = Operands(*(each or 0 for each in (c_void_p * len(Operands._fields)).from_address(table)))
        return body(context, operands, workspace or 0, stream or 0) or 0

    function = RUN_FUNCTION(run)
    return native_run(address_of(function), context, check, function)


def test_steps_of_both_kinds_run_in_order_on_their_own_addresses():
    log = []
    in_c = native(lambda context, *rest: log.append((ctypes.string_at(context, 3), *rest)), b"a\0c")
    inner = chain(in_c, lambda *arguments: log.append(arguments))
    moved = inner.on({"x": ("y", -8), "y": ("workspace", 16), "workspace": ("workspace", 256)})
    chain(in_c, moved.on({"y": ("bias", 4), "workspace": ("workspace", 1)}))(OPERANDS, 9000, 2**40)
    own = Operands(x=3996, w=0, y=9017), 9257, 2**40
    assert log == [(b"a\0c", OPERANDS, 9000, 2**40), (b"a\0c", *own), own]


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (Status.BAD_ARGUMENT, ce.ArgumentError),
        (Status.OUT_OF_MEMORY, ce.OutOfMemoryError),
        (Status.KERNEL_FAILED, ce.BackendError),
        (Status.DEVICE_FAILED, ce.DeviceError),
        (200, ce.BackendError),
        (-1, ce.BackendError),
    ],
)
def test_a_status_stops_the_list_and_comes_out_as_an_exception(status, error):
    later = []
    with pytest.raises(error, match="a native kernel returned"):
        chain(native(lambda *_: status), lambda *_: later.append(1))(OPERANDS, 0, 0)
    assert not later


def test_a_librarys_code_goes_to_the_check_of_the_step_that_failed():
    def checking(name):
        def check(code):
            raise ce.BackendError(f"{name} says {code}")

        return check

    steps = (
        native(lambda *_: 0, check=checking("one")),
        native(lambda *_: 3 + 4004 * 256, check=checking("two")),
    )
    with pytest.raises(ce.BackendError, match="two says 4004"):
        chain(*steps)(OPERANDS, 0, 0)


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt(), SystemExit(3)])
def test_the_exception_of_a_step_in_python_comes_out_itself_and_leaves_nothing_behind(error):
    def fail(*_):
        raise error

    inner = chain(fail)
    with pytest.raises(type(error)) as caught:
        chain(lambda *arguments: inner(*arguments))(OPERANDS, 0, 0)
    assert caught.value is error
    assert caught.traceback[-1].name == "fail"
    with pytest.raises(ce.DeviceError):
        native(lambda *_: Status.DEVICE_FAILED)(OPERANDS, 0, 0)


@pytest.mark.parametrize("executor", ["in C"], indirect=True)  # The fast path needs it.
def test_a_native_kernel_that_fails_on_a_warm_call_is_replaced():
    class Flaky(Anything):
        name, status = "flaky", Status.OK

        def candidates(self, problem, tier):
            return [Candidate("only")]

        def build(self, problem, candidate):
            run = super().build(problem, candidate).run
            return Kernel(native(lambda _, *arguments: self.status or run(*arguments)))

    x, w, flaky = normal(1, 2, 6), normal(2, 2, 3), Flaky()
    own = engine([flaky], backends=["flaky", "reference"])
    for _ in range(3):
        assert_conv(own.conv(x, w), x, w)
    flaky.status = Status.KERNEL_FAILED
    with pytest.warns(ce.ConvEngineWarning, match="flaky:only raised .* Another candidate takes its place"):
        assert_conv(own.conv(x, w), x, w)
