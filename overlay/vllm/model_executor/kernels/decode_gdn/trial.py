# SPDX-License-Identifier: Apache-2.0
"""A seeded step on scratch states: in FP32, by vLLM's kernels and by ours."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from vllm.model_executor.kernels.decode_gdn.launch import SIZE, TAPS, Gdn, Step, Weights


def random_step(kind: Gdn, tokens: int, device: torch.device | str) -> Step:
    """As vLLM lays them out. Slot 0 is no request's."""
    random, heads = torch.Generator(device).manual_seed(0), kind.value_heads

    def values(*shape: int, dtype: torch.dtype = kind.dtype) -> torch.Tensor:
        return torch.randn(shape, generator=random, device=device, dtype=dtype)

    projected = values(tokens, kind.channels + heads * SIZE)
    slots = torch.arange(tokens, 0, -1, dtype=torch.int32, device=device)
    windows = values(tokens + 1, TAPS - 1, kind.channels).mT
    states = values(tokens + 1, heads, SIZE, SIZE, dtype=kind.state)
    return Step(values(tokens, kind.hidden), projected, slots, windows, states)


def random_weights(kind: Gdn, device: torch.device | str) -> Weights:
    """Dummy weights are so small that the norm's epsilon would hide any error."""
    random, heads = torch.Generator().manual_seed(1), kind.value_heads
    shapes = (
        (kind.channels, 1, TAPS),
        (2 * heads, kind.hidden),
        (heads,),
        (heads,),
        (SIZE,),
    )
    dtypes = kind.dtype, kind.dtype, torch.float32, kind.bias, kind.weight
    taps, gates, logs, biases, weight = (
        torch.randn(shape, generator=random).to(device, dtype)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    )
    return Weights(taps, gates * kind.hidden**-0.5, logs - 1, biases, weight, 1e-3)


def results(step: Step, run: Callable[[Step], torch.Tensor]) -> list[torch.Tensor]:
    """The output, the windows and the states, each with a row for every token."""
    output, slots = run(step), step.slots.long()
    return [output, step.windows[slots].flatten(1), step.states[slots].flatten(1)]


def exact(kind: Gdn, weights: Weights, step: Step) -> list[torch.Tensor]:
    """As `results` gives them, in FP32."""
    slots, group = step.slots.long(), kind.value_heads // kind.key_heads
    x, z = step.projected.tensor_split([kind.channels], 1)
    b, a = (step.hidden.float()[:, None] * weights.gates).sum(2).chunk(2, 1)
    window = torch.cat([step.windows[slots], x[..., None]], 2).float()
    mixed = F.silu((window * weights.taps[:, 0]).sum(2)).unflatten(1, (-1, SIZE))
    *keyed, values = mixed.split([kind.key_heads, kind.key_heads, kind.value_heads], 1)
    queries, keys = (
        (n * (n.square().sum(2, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(
            group, 1
        )
        for n in keyed
    )
    rate = weights.decay_logs.exp() * F.softplus(a + weights.decay_biases)
    state = step.states[slots] * (-rate).exp()[..., None, None]
    change = values - (state * keys[:, :, None]).sum(3)
    change *= b.sigmoid()[..., None]
    state += change[..., None] * keys[:, :, None]
    output = (state * queries[:, :, None]).sum(3) * SIZE**-0.5
    output = torch.rms_norm(output, (SIZE,), weights.weight.float(), weights.epsilon)
    gate = (F.silu if kind.has_silu_gate else F.sigmoid)(z.float())
    return [output.flatten(1) * gate, window[..., 1:].flatten(1), state.flatten(1)]


def stock(
    kind: Gdn, weights: Weights, step: Step, ba: torch.Tensor | None = None
) -> torch.Tensor:
    """Qwen3.5's own kernels. It computes `ba` on another stream, so it may be given."""
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
        causal_conv1d_update,
        fused_recurrent_gated_delta_rule_packed_decode,
    )
    from vllm.models.qwen3_5.common.fused_gdn_gated_norm import fused_gdn_gated_rms_norm

    x, z = step.projected.tensor_split([kind.channels], 1)
    b, a = (ba if ba is not None else F.linear(step.hidden, weights.gates)).chunk(2, 1)
    mixed = causal_conv1d_update(
        *(x, step.windows, weights.taps[:, 0], None, "silu"),
        conv_state_indices=step.slots,
    )
    output = z.new_empty(z.shape)
    fused_recurrent_gated_delta_rule_packed_decode(
        *(mixed, a, b, weights.decay_logs, weights.decay_biases),
        *(SIZE**-0.5, step.states, output.view(len(output), 1, -1, SIZE), step.slots),
        use_qk_l2norm_in_kernel=True,
    )
    fused_gdn_gated_rms_norm(
        *(
            output,
            z,
            weights.weight,
            output,
            weights.epsilon,
            kind.value_heads,
            SIZE,
        ),
        norm_before_gate=True,
        activation="silu" if kind.has_silu_gate else "sigmoid",
    )
    return output
