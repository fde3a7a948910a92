"""What cuDNN offers on each generation of card. It builds engines from a description, with no GPU."""

import contextlib
import ctypes
import json
from types import SimpleNamespace

import pytest

from convengine.backend import Note, Tier, UnavailableError, UnsupportedError
from convengine.ir.notation import parse_problem
from convengine_cudnn import backend
from convengine_cudnn import constants as c
from convengine_cudnn.constants import Descriptor, Type
from convengine_cudnn.context import Target
from convengine_cudnn.library import library
from tests.cards import CARDS
from tests.support import passes

DEVICE_PROPERTIES, PROPERTIES_JSON, TYPE_CHAR = 38, 2702, 24
PROPERTIES_OF = {Descriptor.HEURISTICS: 204, Descriptor.ENGINE: 1307, Descriptor.PLAN: 407}
DENSE = "conv x=8x64x28x28 w=64x64x3x3 padding=1"
LINES = [
    *passes(DENSE),
    *passes(f"{DENSE} float16 channels_last"),
    *passes(f"{DENSE} bfloat16 channels_last"),
    *passes("deconv float16 x=8x64x14x14 w=64x32x4x4 stride=2 padding=1 channels_last"),
    *passes("conv float16 x=8x96x28x28 w=96x1x3x3 padding=1 groups=96 channels_last"),
    *passes("conv float64 x=2x8x6x6x6 w=8x8x3x3x3"),
    f"{DENSE} float16 channels_last bias side_input activation=relu",
]


def describe(capability):
    card = CARDS[capability]
    return {
        "deviceName": card.name,
        "deviceVer": 10 * capability,
        "driverVer": 13000,
        "multiProcessorCount": card.processors,
        "maxSharedMemoryPerBlock": 48 * 2**10,
        "maxSharedMemoryPerBlockOptin": card.shared_kib * 2**10,
        "reservedSharedMemoryPerBlock": 2**10 * (capability >= 80),
        "l2CacheSize": card.l2_mib * 2**20,
        "totalGlobalMem": 16 * 2**30,
        "maxThreadsPerSM": card.threads_per_processor,
        "maxThreadsPerBlock": 1024,
        "maxCtasPerSM": 16,
        "maxRegistersPerSM": 65536,
        "regsPerBlock": 65536,
        "smCountOrigin": 0,
        "oversizedSharedMemoryPerBlock": 0,
        "memoryBusWidth": 384,
        "warpSize": 32,
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "maxBlockSize": [1024, 1024, 64],
        "smClockRateKHz": 1_500_000,
        "memClockRateKHz": 2_000_000,
        "supportCoopLaunch": 1,
        "isTccDriver": 0,
        "pciDeviceId": 0,
        "cudaDeviceId": 0,
    }


@pytest.fixture(params=CARDS, ids=lambda capability: f"sm_{capability}")
def capability(request, monkeypatch):
    """Points the backend at that card. Building gives a plan's workspace size in place of a kernel."""
    try:
        cudnn = library()
    except UnavailableError as error:
        pytest.skip(str(error))
    if cudnn.GetVersion() < 91900:
        pytest.skip(f"cuDNN {cudnn.release} can crash when it lists engines without a GPU")
    properties, text = cudnn.create(DEVICE_PROPERTIES), json.dumps(describe(request.param)).encode()
    cudnn.BackendSetAttribute(properties, PROPERTIES_JSON, TYPE_CHAR, len(text), ctypes.c_char_p(text))
    try:
        cudnn.BackendFinalize(properties)
    except UnsupportedError as error:
        if cudnn.GetVersion() < 93000:
            raise
        pytest.skip(f"cuDNN {cudnn.release} wants more of a description than 9.29 does: {error}")
    target = Target({kind: {(code, Type.DESCRIPTOR): properties} for kind, code in PROPERTIES_OF.items()})
    context = SimpleNamespace(building=lambda: contextlib.nullcontext(target))
    monkeypatch.setattr(backend, "context_for", lambda device: context)
    monkeypatch.setattr(
        backend, "plan_kernel", lambda _, plan: cudnn.numbers(plan, c.PLAN_WORKSPACE_BYTES)[0]
    )
    return request.param


def builds(problem, candidate):
    try:
        return backend.CudnnBackend().build(problem, candidate) >= 0
    except UnsupportedError:
        return False


def test_each_pass_has_an_engine_that_standard_precision_allows_and_that_rebuilds_from_its_name(capability):
    lacking = []
    for line in LINES:
        problem = parse_problem(line, "cuda")
        offered = (each for tier in Tier for each in backend.CudnnBackend().candidates(problem, tier))
        ready = (each for each in offered if not each.build_s and Note.TF32 not in each.notes)
        if not any(builds(problem, candidate) for candidate in ready):
            lacking.append(line)
    # Turing has no bfloat16, so there the rewrite `widen` computes it.
    assert lacking == [line for line in LINES if capability < 80 and "bfloat16" in line]


def test_int8_gets_only_compiled_engines_and_only_on_whole_pieces_of_channels(capability):
    line = "conv uint8 x=8x{0}x28x28 w=64x{0}x3x3 padding=1 channels_last x_encoding=0.1:9 y_encoding"
    problem = parse_problem(line.format(64), "cuda")
    assert all(each.build_s for tier in Tier for each in backend.CudnnBackend().candidates(problem, tier))
    with pytest.raises(UnsupportedError, match="a multiple of 16 channels"):
        next(backend.CudnnBackend().candidates(parse_problem(line.format(24), "cuda"), Tier.FIRST))


def test_engines_that_round_to_tf32_say_so_on_the_cards_that_have_it(capability):
    candidates = list(
        backend.CudnnBackend().candidates(parse_problem(f"{DENSE} channels_last", "cuda"), Tier.FIRST)
    )
    assert any(Note.TF32 in candidate.notes for candidate in candidates) == (capability >= 80)
    assert len(set(map(str, candidates))) == len(candidates) > 1
