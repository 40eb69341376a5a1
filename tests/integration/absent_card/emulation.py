# SPDX-License-Identifier: Apache-2.0
"""Compute on the absent card: Triton in its interpreter, and the rest in torch.

The attention kernel gives way to the reference that vLLM tests it against.
"""

import runpy

import torch

from tests.integration.absent_card.libraries import skip_top_k_sampler
from vllm_overlay.carry.rebasing.downloads import unpacked_release
from vllm_overlay.core.install import Install

_REFERENCE = "tests/models/deepseek_v41/nvidia/specialized_decode/ampere/reference.py"


def install():
    _attention()
    _hyper_connections()
    _any_top_k()
    _experts()
    skip_top_k_sampler()
    operators = {
        "_C::fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert": _insert,
        "_C::silu_and_mul_with_clamp": _swiglu,
        "_moe_C::topk_softplus_sqrt": _route,
    }
    for name, operator in operators.items():
        torch.library.impl(name, "CPU", operator)


def _experts():
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    def apply(_, output, hidden_states, w1, w2, topk_weights, topk_ids, **__):
        shares = torch.zeros(len(output), len(w1)).scatter(
            1, topk_ids.long(), topk_weights
        )
        inner = torch.empty(len(w1), len(output), w2.shape[-1])
        _swiglu(inner, hidden_states.float() @ w1.float().mT, 10)
        output.copy_(torch.einsum("te,eti,ehi->th", shares, inner, w2.float()))

    TritonExperts.apply = apply


def _swiglu(out, gate_up, limit, *_):
    gate, up = gate_up.float().chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))


def _any_top_k():
    """The interpreter is slow, and a short prompt has fewer keys than V4 selects."""
    from vllm.model_executor.kernels.attention.dsa.decode_indexer import route
    from vllm.models.deepseek_v4.nvidia.portable import eligibility

    route.TOP_KS = eligibility.TOP_KS = (*route.TOP_KS, 64)


def reference_attention():
    """With the arguments of vLLM's Ampere kernel."""
    source = unpacked_release(Install.find().version())
    reference = runpy.run_path(str(source / _REFERENCE))["sparse_mla"]

    def sparse_mla(*arguments, v4_records):
        *inputs, out = arguments
        # It does not expect layers to share blocks.
        inputs = (x.contiguous() if torch.is_tensor(x) else x for x in inputs)
        out.copy_(reference(*inputs, v4_records=v4_records))

    return sparse_mla


def _attention():
    from vllm.models.deepseek_v4.nvidia.portable import attention

    attention.sparse_mla = reference_attention()
    # So that one step has a long prefill beside a short one.
    attention.MIN_WIDENED_TOKENS = 64


def _insert(q, kv, cache, slots, positions, cos_sin, _heads, epsilon, block_size, *_):
    from vllm.models.deepseek_v4.common.ops import quantize_and_insert_k_cache

    cos, sin = cos_sin[positions, None].chunk(2, -1)

    def rotated(rows):
        pairs = torch.view_as_complex(rows[..., -64:].unflatten(-1, (32, 2)).clone())
        tail = torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(-2)
        return torch.cat([rows[..., :-64], tail], -1).bfloat16()

    keys = rotated(kv.float()[:, None])[:, 0]
    quantize_and_insert_k_cache(keys, cache, slots, block_size)
    return rotated(torch.rms_norm(q.float(), q.shape[-1:], eps=epsilon))


def _route(
    weights, ids, _rows, logits, _normal, factor, bias, tokens=None, table=None, *_
):
    scores = torch.nn.functional.softplus(logits.float()).sqrt()
    ids.copy_((scores + bias).topk(ids.shape[1])[1] if table is None else table[tokens])
    chosen = scores.gather(1, ids.long())
    weights.copy_(chosen / chosen.sum(1, keepdim=True) * factor)


def _hyper_connections():
    from vllm.model_executor.kernels.mhc import mhc_post_torch, mhc_pre_torch
    from vllm.models.deepseek_v4.nvidia import model, mtp

    def pre(residual, *arguments, norm_weight, norm_eps, **_):
        *mixes, x = mhc_pre_torch(residual, *arguments)
        return *mixes, torch.rms_norm(x, x.shape[-1:], norm_weight, norm_eps)

    def first(x, fn, *arguments, **options):
        residual = x[:, None].repeat(1, fn.shape[1] // x.shape[1], 1)
        return residual, *pre(residual, fn, *arguments, **options)

    def post_and_pre(*arguments, **options):
        residual = mhc_post_torch(*arguments[:4])
        return residual, *pre(residual, *arguments[4:], **options)

    def head(streams, fn, scale, base, rms_eps, hc_eps):
        flat = torch.rms_norm(streams.flatten(1).float(), fn.shape[1:], eps=rms_eps)
        shares = (flat @ fn.T * scale + base).sigmoid() + hc_eps
        return (shares[..., None] * streams).sum(1).bfloat16()

    model.mhc_pre_tilelang, model.mhc_pre_broadcast_tilelang = pre, first
    model.mhc_fused_post_pre_tilelang = post_and_pre
    model.mhc_fused_post_pre_tilelang_reuse_residual = post_and_pre
    for module in (model, mtp):
        module.mhc_post_tilelang = mhc_post_torch
        module.hc_head_fused_kernel_tilelang = head
