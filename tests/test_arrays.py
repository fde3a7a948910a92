"""Arrays of every kind, in and out."""

import copy
import gc
import pickle
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import convengine as ce
from convengine.arrays import dlpack
from tests.support import assert_conv, engine, normal, run_python

X, W = normal(2, 4, 8, 8), normal(6, 4, 3, 3)


class DLPackOnly:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDLPack(DLPackOnly):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class InterfaceOnly:
    def __init__(self, tensor):
        self.tensor = tensor
        name = "__cuda_array_interface__" if tensor.is_cuda else "__array_interface__"
        setattr(self, name, getattr(tensor if tensor.is_cuda else tensor.numpy(), name))


def misaligned(array):
    shifted = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), offset=1)
    shifted[...] = array
    return shifted


def field_of_records(array):
    records = np.zeros(array.shape, [("flag", np.int8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[::-1, ::-1, :, ::-1],
        lambda a: np.repeat(a, 2, axis=3)[..., ::2],
        lambda a: np.broadcast_to(a[:, :, :1], a.shape),
        lambda a: a.astype(">f4"),
        np.asfortranarray,
        misaligned,
        field_of_records,
    ],
)
def test_numpy_arrays_of_any_strides_are_read_rightly(view):
    x, w = view(X), view(W)
    for weights in (w, w, ce.default_engine().prepack(w)):
        y = ce.conv(x, weights)
        assert type(y) is np.ndarray
        assert_conv(y, x, w)


@pytest.mark.parametrize("view", [misaligned, field_of_records, lambda a: a.astype(">f4")])
def test_an_out_that_would_have_to_be_copied_is_refused(view):
    with pytest.raises(ce.ArgumentError, match="out is read-only, misaligned"):
        ce.conv(X, W, out=view(normal(2, 6, 6, 6)))


def test_numpys_bfloat16_is_that_of_ml_dtypes():
    x, w = (np.round(array).astype(ml_dtypes.bfloat16) for array in (X, W))
    y = ce.conv(x, w)
    assert y.dtype == ml_dtypes.bfloat16
    assert_conv(y, x, w)  # Small integers are exact.


def test_the_result_is_of_the_first_operands_library():
    assert type(ce.conv(torch.from_numpy(X), W)) is torch.Tensor
    assert type(ce.conv(X, torch.from_numpy(W))) is np.ndarray


def test_a_pytorch_result_is_an_ordinary_tensor(device):
    x, w = torch.from_numpy(X).to(device), torch.from_numpy(W).to(device)
    with torch.inference_mode():
        assert ce.conv(x, w).is_inference()
    y = ce.conv(x, w).requires_grad_()
    y.sum().backward()
    assert (y.device, y.is_inference(), bool(y.grad.eq(1).all())) == (x.device, False, True)


def test_a_lazily_negated_tensor_keeps_its_sign():
    plain, negated = torch.from_numpy(X), torch._neg_view(torch.from_numpy(X))
    assert_conv(ce.conv(plain, W), X, W)
    assert_conv(ce.conv(negated, W), -X, W)


def test_parameters_are_taken_only_where_no_gradient_is_lost():
    w = torch.nn.Parameter(torch.from_numpy(W))
    with torch.no_grad():
        assert_conv(ce.conv(X, w), X, W)
    assert_conv(ce.conv(X, ce.default_engine().prepack(w)), X, W)
    with pytest.raises(ce.ArgumentError, match="requires grad"):
        ce.conv(X, w)


def test_a_forward_mode_tangent_is_not_dropped_in_silence():
    x = torch.from_numpy(X)
    ce.conv(x, W)
    with forward_ad.dual_level(), pytest.raises(ce.ArgumentError, match="requires grad"):
        ce.conv(forward_ad.make_dual(x, x), W)


def test_numpys_error_state_does_not_reach_tuning():
    x, w = np.ones((2, 40, 6, 6), np.float16), np.ones((8, 40, 5, 5), np.float16)
    with np.errstate(all="raise"):
        assert (ce.conv(x, w, conv_scale=np.float16(2)) == 2000).all()


def test_autograd_notices_that_out_was_overwritten():
    out = torch.zeros(2, 6, 6, 6)
    loss = (torch.ones(1, requires_grad=True) * out).sum()
    ce.conv(X, W, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("wrap", [DLPackOnly, OldDLPack, InterfaceOnly])
def test_a_library_without_an_adapter_gets_an_array_that_exports_dlpack(wrap, device):
    x = torch.from_numpy(X).to(device).contiguous(memory_format=torch.channels_last)
    w = torch.from_numpy(W).to(device)
    y = ce.conv(wrap(x), wrap(w))
    assert (type(y), y.shape, y.dtype, y.device) == (ce.Array, (2, 6, 6, 6), "float32", device)
    assert_conv(y.numpy(), X, W)
    assert_conv(ce.conv(x, wrap(w)), x, w)
    assert_conv(ce.conv(wrap(x), w).numpy(), X, W)
    tensor = torch.from_dlpack(y)
    del y
    gc.collect()
    ce.conv(wrap(-x), wrap(w))  # It would take the memory, had that been freed.
    assert tensor.is_contiguous(memory_format=torch.channels_last)
    assert_conv(tensor, x, w)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_an_array_makes_the_round_trip_in_every_type(dtype, device):
    values = np.round(X).transpose(0, 3, 1, 2)[::-1].astype(ce.TensorSpec((), dtype).dtype.numpy)
    array = ce.to_device(values, device)
    assert np.array_equal(np.asarray(array), values)
    tensor = torch.from_dlpack(array)
    assert (tensor.dtype, tensor.stride(1)) == (getattr(torch, dtype), 1)
    assert np.array_equal(tensor.double().cpu(), values.astype(np.float64))


@pytest.mark.parametrize("max_version", [None, (1, 0)])
@pytest.mark.parametrize("copy", [None, False, True])
def test_dlpack_copies_exactly_when_it_is_asked_to(copy, max_version, device):
    array = ce.to_device(X.transpose(0, 2, 3, 1), device)
    capsule = array.__dlpack__(copy=copy, max_version=max_version)
    assert dlpack.open_capsule(capsule)[1] == bool(copy and max_version)  # The flag of a copy.
    tensor = torch.from_dlpack(capsule)
    assert np.array_equal(tensor.cpu(), X.transpose(0, 2, 3, 1))
    assert not tensor.zero_().any()
    assert array.numpy().any() == bool(copy)


def test_dlpack_exports_to_the_cpu_from_any_device_and_to_no_other(device):
    array = ce.to_device(X, device)
    assert np.array_equal(np.from_dlpack(array, device="cpu", copy=True), X)
    for options in [{"dl_device": (2, 7)}, *[{"dl_device": (1, 0), "copy": False}] * (device != "cpu")]:
        with pytest.raises(BufferError, match="exported only there"):
            array.__dlpack__(**options)


def test_a_read_only_dlpack_array_cannot_be_out():
    out = np.broadcast_to(normal(2, 6, 6, 6), (2, 6, 6, 6))
    with pytest.raises(ce.ArgumentError, match="out is read-only"):
        ce.conv(X, W, out=DLPackOnly(out))


def test_a_dlpack_array_starts_at_its_byte_offset():
    class SecondSample(DLPackOnly):
        def __dlpack__(self, **options):
            capsule = self.array[:1].__dlpack__(**options)
            dlpack.open_capsule(capsule)[0].byte_offset += self.array.strides[0]
            return capsule

    assert_conv(ce.conv(SecondSample(X), W).numpy(), X[1:], W)


def test_an_interface_whose_strides_are_no_whole_elements_is_refused():
    field = field_of_records(X)
    with pytest.raises(ce.ArgumentError, match="expected multiples of 4"):
        ce.conv(SimpleNamespace(__array_interface__=field.__array_interface__), W)


def test_a_registered_adapter_makes_the_results():
    class Boxed(DLPackOnly):
        pass

    class BoxedAdapter(ce.ArrayAdapter):
        def empty(self, spec, stream):
            return Boxed(torch.empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype)))

    own = engine()
    assert type(own.conv(Boxed(X), W)) is ce.Array
    ce.register_array_adapter(Boxed, BoxedAdapter())
    y = own.conv(Boxed(X), W)
    assert type(y) is Boxed
    assert_conv(y.array.numpy(), X, W)


def test_importing_loads_no_native_library_and_cpu_work_needs_neither_cuda_nor_pytorch():
    code = """
        import sys
        sys.modules["cuda"] = sys.modules["torch"] = None
        import numpy as np, convengine as ce
        maps = open("/proc/self/maps").read()
        print([name for name in ("libdnnl", "libcud", "convengine_simd") if name in maps])
        print(ce.default_engine().plan("conv", np.ones((1, 1, 3), "f"), np.ones((1, 1, 3), "f")).backend)
        try:
            ce.Engine(ce.Config(backends=["cudnn"]))
        except ce.UnavailableError as error:
            print(error)
    """
    loaded, backend, message = run_python(code).splitlines()
    assert loaded == "[]"
    assert backend in ("onednn", "simd")
    assert "cuda-bindings is missing" in message
    assert 'pip install ".[cuda]"' in message


def test_asking_for_cudnn_without_a_gpu_says_what_is_missing():
    code = """
        import convengine as ce
        try:
            ce.Engine(ce.Config(backends=["cudnn"]))
        except ce.UnavailableError as error:
            print(error)
    """
    assert "no NVIDIA driver with a GPU was found" in run_python(code, env={"CUDA_VISIBLE_DEVICES": ""})


def test_copies_of_arrays_and_packed_weights_outlive_the_originals(device):
    own = engine()
    originals = ce.to_device(X, device), own.prepack(ce.to_device(W, device)), own
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(originals[1])
    (x, w, own), revived = copy.deepcopy(originals), pickle.loads(pickle.dumps(originals[0]))
    del originals
    gc.collect()
    _reusers = [ce.to_device(np.full_like(array, 9), device) for array in (X, W) * 4]
    assert_conv(own.conv(x, w).numpy(), X, W)
    assert np.array_equal(revived.numpy(), X)


def test_ml_dtypes_is_imported_only_for_bfloat16():
    code = """
        import sys, numpy as np, convengine as ce
        x, own = np.ones((1, 1, 3), "f"), ce.Engine(ce.Config(selection="heuristic"))
        print(own.conv(x, x).item(), own.conv(x, x).item(), "ml_dtypes" in sys.modules)
        x = x.astype(ce.backend.DType.BFLOAT16.numpy)
        print(own.conv(x, x).dtype, own.conv(x, x).dtype)
    """
    assert run_python(code) == "3.0 3.0 False\nbfloat16 bfloat16\n"
