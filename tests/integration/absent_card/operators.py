# SPDX-License-Identifier: Apache-2.0
"""In torch, the compiled kernels that a small model needs under `recording`."""

import torch


def install():
    operators = {
        "vocab_parallel_embedding": _embed,
        "gdn_prefill_conv": _convolve,
        "weak_ref_tensor": torch.Tensor.detach,
        "rms_norm": _normalize,
        "rotary_embedding": _rotate,
        "rotary_embedding_out": _rotate_into,
    }
    for name, operator in operators.items():
        torch.library.impl(f"_C::{name}", "CPU", operator)
    _flashinfers_norms()


def _normalize(out, x, weight, epsilon):
    """A weight of two dimensions has a row for each of the first."""
    rows = weight.view(len(x), *[1] * (x.ndim - 2), -1) if weight.ndim > 1 else weight
    out.copy_(torch.rms_norm(x, x.shape[-1:], eps=epsilon) * rows)


def _rotate(positions, query, key, *settings):
    _rotate_into(positions, query, key, query, key, *settings)


def _rotate_into(positions, query, key, query_out, key_out, *settings):
    from vllm.ir.ops.rotary_embedding import rotary_embedding_query_only

    rotate = rotary_embedding_query_only.impls["native"].impl_fn
    for x, out in (query, query_out), (key, key_out):
        if x is not None:
            out.copy_(rotate(positions, x, *settings[:3]))


def _flashinfers_norms():
    from flashinfer import norm

    def normalize(x, weight, epsilon):
        return torch.rms_norm(x, weight.shape, 1 + weight, epsilon)

    def add_and_normalize(x, residual, *others):
        x.copy_(normalize(residual.add_(x), *others))

    norm.gemma_rmsnorm, norm.gemma_fused_add_rmsnorm = normalize, add_and_normalize


def _convolve(x, weight, states, starts, slots, has_state, a, b, decay, bias, *rest):
    """What it leaves unwritten is NaN, as uninitialised memory may be."""
    functional, outputs = torch.nn.functional, rest[:5]
    for each in outputs:
        each.fill_(torch.nan)
    for number, slot in enumerate(slots.tolist()):
        rows = slice(*starts[number : number + 2].tolist())
        if slot == 0 or rows.start == rows.stop:
            continue
        history = states[slot, :, :3]
        known = history if has_state[number] else torch.zeros_like(history)
        inputs = torch.cat([known, x[rows].T], 1)
        history.copy_(inputs[:, -3:])
        taps = inputs.unfold(1, 4, 1).float() * weight[:, None].float()
        heads = functional.silu(taps.sum(2).T).unflatten(1, (-1, 128))
        q, k, v = heads.split([each.shape[1] for each in outputs[:3]], 1)
        q, k = (each * (each.square().sum(2, True) + 1e-6).rsqrt() for each in (q, k))
        gate = -decay.exp() * functional.softplus(a[rows].float() + bias)
        values = q, k, v, gate, b[rows].float().sigmoid()
        for output, value in zip(outputs, values, strict=True):
            output[rows] = value


def _embed(out, ids, weight, first, end, *_):
    is_own = (first <= ids) & (ids < end)
    out.copy_(weight[(ids - first) * is_own] * is_own[:, None])


def store(key, value, key_cache, value_cache, slots, *_):
    rows = (slots >= 0).nonzero()[:, 0]
    where = slots[rows] // key_cache.shape[1], slots[rows] % key_cache.shape[1]
    key_cache[where], value_cache[where] = key[rows], value[rows]


def attend(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **_):
    for request, length in enumerate(seqused_k.tolist()):
        rows = slice(*cu_seqlens_q[request : request + 2].tolist())
        keys, values = (x[block_table[request]].flatten(0, 1)[:length] for x in (k, v))
        visible = torch.ones(len(q[rows]), length).tril(length - len(q[rows])).bool()
        heads_first = (x.float().transpose(0, 1) for x in (q[rows], keys, values))
        out[rows] = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, visible, scale=softmax_scale, enable_gqa=True
        ).transpose(0, 1)
