# SPDX-License-Identifier: Apache-2.0
"""The gated delta net's kernel. With no GPU, it runs on the CPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.marks import is_offered

if not is_offered("decode-gdn"):
    pytest.skip("this vLLM has no decode-gdn", allow_module_level=True)

from vllm.model_executor.kernels.decode_gdn import trial
from vllm.model_executor.kernels.decode_gdn.launch import Gdn
from vllm.overlay.tunable import errors
from vllm_overlay.harness.cpu_cuda import kernels_on

BF16, FP16 = torch.bfloat16, torch.float16
SMALL = Gdn(BF16, 256, 2, 4)


@pytest.fixture(autouse=True)
def _kernels(device):
    with kernels_on(device):
        yield


def ours(kind, device):
    weights = trial.random_weights(kind, device)
    return weights, partial(kind, weights, readers=kind.new_readers(device))


@pytest.mark.parametrize(
    "kind",
    [
        SMALL,
        Gdn(BF16, 2560, 1, 3, BF16, torch.float32, torch.float32, has_silu_gate=False),
        Gdn(FP16, 2048, 2, 2, FP16, FP16, FP16),
    ],
    ids=str,
)
def test_step_after_step_it_follows_fp32(device, kind):
    (weights, run), step = ours(kind, device), trial.random_step(kind, 2, device)
    for _ in range(3):
        step = step._replace(projected=step.projected.roll(1, 1))
        expected = trial.exact(kind, weights, step)
        output, windows, states = trial.results(step, run)
        assert errors(output, expected[0]).max() < 0.003
        assert torch.equal(windows.float(), expected[1])
        limit = 1e-4 if kind.state == torch.float32 else 0.003
        assert errors(states, expected[2]).max() < limit


@pytest.mark.gpu
def test_vllms_own_kernels_agree_with_the_reference(device):
    weights, step = (
        trial.random_weights(SMALL, device),
        trial.random_step(SMALL, 2, device),
    )
    expected = trial.exact(SMALL, weights, step)
    outputs = trial.results(step, partial(trial.stock, SMALL, weights))
    for stocks, exact in zip(outputs, expected, strict=True):
        assert errors(stocks, exact).max() < 0.02


def test_padding_and_other_requests_states_are_left_alone(device):
    (weights, run), step = ours(SMALL, device), trial.random_step(SMALL, 3, device)
    # The windows in vLLM's other layout.
    step = step._replace(windows=step.windows.contiguous())
    expected = trial.exact(SMALL, weights, step)[0]
    step.slots[1], step.projected[1] = 0, torch.nan
    before = step.windows.clone(), step.states.clone()
    output = run(step)
    assert not output[1].any() and errors(output[::2], expected[::2]).max() < 0.003
    assert torch.equal(step.windows[::2], before[0][::2])
    assert torch.equal(step.states[::2], before[1][::2])


@pytest.mark.parametrize(
    "change",
    [
        lambda own: {"hidden": own.hidden[:, 128:]},
        lambda own: {"hidden": own.hidden[:1]},
        lambda own: {"hidden": own.hidden.float()},
        lambda own: {"slots": own.slots.long()},
        lambda own: {"windows": own.windows.repeat(1, 1, 2)},
        lambda own: {"states": own.states.mT},
        lambda own: {"states": own.states.bfloat16()},
    ],
)
def test_other_calls_are_refused(device, change):
    step = trial.random_step(SMALL, 2, device)
    other = step._replace(**change(step))
    assert SMALL.reads(step[0], *step[2:]) and not SMALL.reads(other[0], *other[2:])


@pytest.mark.gpu
@pytest.mark.parametrize("value_heads", [32, 48])
def test_more_blocks_than_fit_at_once_share_their_windows_rightly(value_heads):
    kind = replace(SMALL, key_heads=16, value_heads=value_heads)
    (weights, run), step = ours(kind, "cuda"), trial.random_step(kind, 64, "cuda")
    for _ in range(10):
        step = step._replace(projected=step.projected.roll(1, 1))
        expected = trial.exact(kind, weights, step)
        output, windows, _ = trial.results(step, run)
        assert errors(output, expected[0]).max() < 0.003
        assert torch.equal(windows.float(), expected[1])
