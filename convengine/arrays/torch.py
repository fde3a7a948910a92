"""The adapter for PyTorch tensors, which are read directly: DLPack would cost ten times as much."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad

from convengine._support.extensions import optional_extension
from convengine.arrays.adapter import ArrayAdapter, Factory, FastReader, Inspected, Located
from convengine.arrays.recycling import MIN_BYTES, BufferSource, one_off_allocator, recycler, shared_size
from convengine.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError
from convengine.ir.tensor import MAX_ALIGNMENT, TensorSpec


def _public_current_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


# The private function, which Triton and Inductor also call, makes no Stream object.
_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_current_stream)
# Inductor's generated code allocates through these, which skip the dispatcher and take half the time.
_DIRECT = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
# A new thread has OpenMP's default count. PyTorch applies `set_num_threads` to it when first asked there.
_adopt_thread_count = torch.get_num_threads
PLAIN_TYPES = torch.Tensor, torch.nn.Parameter  # Other subclasses may hold their data elsewhere.


def _needs_gradient(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    is_forward_mode = forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()
    return is_forward_mode and forward_ad.unpack_dual(tensor).tangent is not None


def _label(tensor: torch.Tensor) -> int | None:
    _adopt_thread_count()
    if (
        tensor.is_neg()
        or forward_ad._current_level >= 0
        or (tensor.requires_grad and torch.is_grad_enabled())
    ):
        return None
    return 0


if _extension := optional_extension("convengine.arrays._torch_label"):
    _label = functools.partial(_extension.label, _adopt_thread_count, torch.is_grad_enabled, vars(forward_ad))


def _public_empty(spec: TensorSpec) -> Callable[[], torch.Tensor]:
    dtype, device = getattr(torch, spec.dtype), torch.device(spec.device)
    return functools.partial(torch.empty_strided, spec.shape, spec.strides, dtype=dtype, device=device)


def _allocate(nbytes: int) -> tuple[torch.UntypedStorage, int]:
    try:
        storage = torch.UntypedStorage(nbytes, device="cpu")
    except RuntimeError as error:
        raise OutOfMemoryError(f"{nbytes} bytes do not fit on cpu") from error
    return storage, storage.data_ptr()


def _is_intact(storage: torch.UntypedStorage, address: int, nbytes: int) -> bool:
    """Whether a storage is still as `_allocate` made it.

    A user may have resized it, lent it to NumPy, or moved it to memory that another process shares.
    """
    is_own = storage.resizable() and not storage.is_shared()
    return is_own and storage.data_ptr() == address and storage.nbytes() == nbytes


_BUFFER_SOURCE = BufferSource(
    _allocate, lambda storage: torch._C._storage_Use_Count(storage._cdata) == 1, _is_intact
)


def _recycled_empty(spec: TensorSpec) -> Callable[[], torch.Tensor]:
    allocate, blank = recycler(_BUFFER_SOURCE, spec.span_bytes), _public_empty(spec.dense(shape=(0,)))
    return lambda: blank().set_(allocate()[0], 0, spec.shape, spec.strides)


@functools.lru_cache(64)
def _one_off_scratch(nbytes: int) -> Factory:
    allocate = one_off_allocator(_BUFFER_SOURCE, nbytes, private=True)
    return lambda stream: allocate()


def _new(spec: TensorSpec, quick: Callable[[], Any] | None, stream: int) -> tuple[torch.Tensor, int]:
    """A tensor like `spec` with its address. `quick` makes one on the current device and stream."""
    index = None if spec.device == "cpu" else int(spec.device.removeprefix("cuda:"))
    try:
        if index is not None and stream != _current_stream(index):
            # The allocator reuses a block in the order of the stream that it was taken on.
            with torch.cuda.stream(_as_stream(stream, torch.device(spec.device))):
                tensor = _public_empty(spec)()
        else:
            tensor = (quick or _public_empty(spec))()
            if index is not None and tensor.get_device() != index:
                tensor = _public_empty(spec)()
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise OutOfMemoryError(f"{spec.span_bytes} bytes do not fit on {spec.device}") from error
        raise
    return tensor, tensor.data_ptr()


class TorchAdapter(ArrayAdapter):
    """Reads PyTorch tensors directly, and allocates through PyTorch."""

    orders_reuse = True

    def empty(self, spec: TensorSpec, stream: int) -> Any:
        return self.factory(spec)(stream)[0]

    def current_stream(self, array: torch.Tensor) -> int:
        return _current_stream(array.get_device()) if array.is_cuda else 0

    def locate(self, array: torch.Tensor, stream: int) -> Located:
        _adopt_thread_count()
        try:
            if array.is_neg():  # PyTorch has negated it lazily, so its memory has the wrong sign.
                with torch.cuda.stream(_as_stream(stream, array.device)) if array.is_cuda else nullcontext():
                    address, resolved_key, owner = self.locate(array.resolve_neg(), stream)
                return address, (resolved_key, "negated"), owner
            address = array.data_ptr()
            alignment = address % MAX_ALIGNMENT if address else None
            key = array.shape, array.stride(), array.dtype, array.device, alignment, _needs_gradient(array)
        except (AttributeError, RuntimeError, ValueError) as error:
            raise ArgumentTypeError(f"it is not a dense tensor with data of its own: {error}") from error
        return address, key, array

    def inspect(self, array: torch.Tensor, stream: int) -> Inspected:
        if array.is_nested:
            raise ArgumentTypeError("it is a nested tensor; expected a dense one")
        resolved = array.resolve_neg()
        address = resolved.data_ptr()
        found = Inspected.at(
            address, array.shape, array.dtype, array.device, resolved.stride(), not array.is_neg()
        )
        if found.spec.size and not address:
            raise ArgumentError(f"it is a {type(array).__name__} without data; expected a real tensor")
        return found._replace(needs_gradient=_needs_gradient(array))

    def locate_buffer(self, array: torch.Tensor, stream: int) -> tuple[int, str, int]:
        if array.layout is torch.strided and array.is_contiguous() and not array.requires_grad:
            return array.data_ptr(), str(array.device), array.nbytes
        return super().locate_buffer(array, stream)

    def factory(self, spec: TensorSpec, private: bool = False) -> Factory:
        return functools.partial(_new, spec, self._maker(spec, 0, private))

    def mark_written(self, array: torch.Tensor, stream: int) -> None:
        # So that autograd refuses a backward pass that needs the old values.
        torch.autograd.graph.increment_version(array)

    def _one_off_factory(self, spec: TensorSpec, private: bool = False) -> Factory:
        if spec.device != "cpu":
            return self.factory(spec, private)
        if private:
            return _one_off_scratch(shared_size(spec.span_bytes))
        return functools.partial(_new, spec, None)

    def _maker(self, spec: TensorSpec, stream: int, private: bool = False) -> Callable[[], Any]:
        """A function that allocates a tensor like `spec` in the quickest way that PyTorch offers.

        On a GPU it may use PyTorch's current device in place of the spec's.
        """
        if spec.device == "cpu" and spec.span_bytes >= MIN_BYTES:
            shared = spec.dense(shape=(shared_size(spec.span_bytes) // spec.dtype.itemsize,))
            return _recycled_empty(shared if private else spec)
        if direct := getattr(_DIRECT, f"_empty_strided_{spec.device.partition(':')[0]}", None):
            return functools.partial(direct, spec.shape, spec.strides, getattr(torch, spec.dtype))
        return _public_empty(spec)

    def _fast_reader(self, array_type: type) -> FastReader | None:
        exchange = getattr(array_type, "__dlpack_c_exchange_api__", None)
        return FastReader(_label, exchange) if exchange and array_type in PLAIN_TYPES else None


def _as_stream(handle: int, device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
