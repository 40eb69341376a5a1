# SPDX-License-Identifier: Apache-2.0
"""The CUDA kernels that serve other GPUs than Hopper assemble for each of them."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.marks import full, needs_patch
from vllm.model_executor.kernels.jit import nvrtc
from vllm.overlay import device as devices
from vllm.overlay.device import OTHER_CAPABILITIES, Device
from vllm_overlay.harness.absent.cards import CARDS
from vllm_overlay.harness.cpu_cuda import h200
from vllm_overlay.suites.dsv4_portable import pretend

pytestmark = needs_patch("draft-head")
BF16, FP16 = torch.bfloat16, torch.float16
NO_SPILLS = "--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error"
# From the CUDA C++ Programming Guide's technical specifications, in KiB.
SHARED = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


def device_of(capability):
    """The card of that kind with the fewest SMs."""
    cards = [each for each in CARDS.values() if each.capability == capability]
    assert {each.shared_kib for each in cards} == {SHARED[capability]}
    card = min(cards, key=lambda each: each.processors)
    return Device(card.name, capability, card.processors, card.shared_kib << 10)


def layouts(rows, columns):
    from vllm.model_executor.kernels.gemv import layouts

    yield layouts.Marlin(rows, columns, "kOffsetBy8", 128, BF16)
    yield layouts.Marlin(rows, columns, "kE2m1", 32, torch.float8_e8m0fnu)
    yield layouts.Humming(rows, columns, "kZeroPoints", 128, BF16)
    yield layouts.Unquantized(rows, columns, BF16)
    yield layouts.Fp8(rows, columns, 128)


def linear(device):
    from vllm.model_executor.kernels.gemv.linear_kernel import SIZES, candidates
    from vllm.model_executor.kernels.gemv.matrix import Stored

    for layout in layouts(5120, 2048):
        for most in SIZES:
            first, *others = candidates(Stored(layout), BF16, device, False, most)
            yield from (first, *(each for each in others if each.tiles > 1))


def block(device):
    from vllm.model_executor.kernels.gemv.layouts import Unquantized
    from vllm.model_executor.kernels.gemv.matrix import Stored
    from vllm.model_executor.layers.fused_moe.dispatch.block import (
        launch,
        parts,
        tiling,
    )

    router = parts.RouterKind(128, 8, parts.Scoring.SOFTMAX, True, logit=BF16)
    gate = Stored(Unquantized(128, 2048, BF16, 4))
    for up, down in zip(layouts(1536, 2048), layouts(2048, 768), strict=True):
        own = Stored(up), Stored(down), parts.Pairing.GATE_FIRST, parts.Activation()
        kind = parts.Kind(BF16, 2048, 128, router, parts.MlpKind(768, *own), gate)
        for tokens in tiling.CAPACITIES:
            for choice in tiling.choices(device):
                yield launch.source_for(kind, tokens, device, choice)


def attention(device):
    from vllm.model_executor.kernels.attention.decode import launch, tuning

    shapes = (BF16, 32, 4, 128), (BF16, 64, 8, 64, BF16), (FP16, 16, 2, 256)
    if device.has_fp8:
        shapes += (BF16, 64, 8, 64, BF16, True), (BF16, 32, 4, 128, None, True, True)
    for queries in (4, 1, 16):
        for shape in shapes:
            kernels = tuning.kernels_for(launch.Heads(*shape), device, queries)
            if kernels.shared_bytes <= device.shared_bytes:
                yield kernels
                if isinstance(kernels, tuning.Single):
                    yield from tuning.for_crowds(kernels)
            else:
                assert kernels.shape.size == 256


def draft_head(device):
    from vllm.model_executor.kernels.draft_head.shortlist import Rescore
    from vllm.model_executor.kernels.gemv.linear_kernel import candidates

    yield (kind := Rescore(151936, 2048, BF16))
    yield candidates(kind.stored, BF16, device)[0]


def small(device):
    from vllm.model_executor.kernels.decode_gdn.launch import Gdn
    from vllm.model_executor.kernels.fusions.launch import Small

    yield Small(BF16, device.has_fp8)
    yield Gdn(BF16, 2048, 16, 32)
    yield Gdn(BF16, 5120, 16, 48)


def spills(source, directories, device):
    """The most bytes in any kernel. An error other than a spill is raised."""
    try:
        with mock.patch.object(nvrtc, "_OPTIONS", (*nvrtc._OPTIONS, *NO_SPILLS)):
            assert nvrtc.Program(source, directories, device).binary[:4] == b"\x7fELF"
    except RuntimeError as error:
        if found := re.findall(r"(\d+) bytes spill stores", str(error)):
            return max(map(int, found))
        raise
    return 0


@pytest.mark.parametrize("how_many", [1, full(None)])
@pytest.mark.parametrize("capability", OTHER_CAPABILITIES)
def test_they_assemble_without_spills(capability, how_many):
    """Drafts on heads of 256 take all 255 registers, and may spill two more."""
    device = device_of(capability)
    for family in (linear, block, attention, draft_head, small):
        for each in list(family(device))[:how_many]:
            is_full = (
                family is attention and each.shape.size == 256 and each.queries > 1
            )
            assert spills(each.source(), each.directories(), device) <= 8 * is_full, (
                each
            )


def test_a_spill_shows():
    source = """
    extern "C" __global__ void __launch_bounds__(1024, 2) f(volatile float* x) {
      float all[64];
      _Pragma("unroll") for (int n = 0; n < 64; ++n) all[n] = x[n];
      _Pragma("unroll") for (int n = 0; n < 64; ++n) x[n] = all[63 - n];
    }"""
    assert spills(source, (), device_of(80)) > 8


@pytest.mark.parametrize("capability", [80, 89])
def test_a_stand_in_gets_ptx_with_no_newer_instruction(capability, monkeypatch):
    monkeypatch.setenv("VLLM_OVERLAY_OTHER_GPUS", "1")
    told = replace(h200(), capability=capability)
    monkeypatch.setattr(devices, "_ask_the_driver", lambda: told)
    pretend.build_for_the_older_gpu()
    device, real = devices._ask_the_driver(), device_of(capability)
    assert (device.sms, device.shared_bytes) == (real.sms, real.shared_bytes)
    kernels = next(attention(device))
    ptx = nvrtc.Program(kernels.source(), kernels.directories(), device).binary.decode()
    assert f".target sm_{capability}\n" in ptx and "prefetch.global.L2" in ptx
    assert "griddepcontrol" not in ptx
