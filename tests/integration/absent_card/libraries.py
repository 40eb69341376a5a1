# SPDX-License-Identifier: Apache-2.0
"""Let DeepGEMM, FlashInfer, FlashAttention and FlashMLA launch nothing.

They stay installed and importable, so that vLLM chooses among them as on a real card.
"""

import torch

from tests.integration.absent_card import card
from vllm_overlay.harness.absent import launches


def _nothing(*_, **__):
    pass


def _zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def _attend(q, _keys, values, *_):
    return q.new_zeros(*q.shape[:-1], values.shape[-1]), *q.new_zeros(3, 1)


DEEP_GEMM = {
    "get_paged_mqa_logits_metadata": lambda _, __, sms, **___: _zeros(sms + 1, 2),
    "fp8_fp4_paged_mqa_logits": lambda q, *_, **__: torch.zeros(
        q[0].shape[:2].numel(), 4096
    ),
    "fp8_fp4_mqa_logits": lambda q, keys, *_, **__: torch.zeros(
        len(q[0]), len(keys[0])
    ),
}
_OPERATORS = {
    "_vllm_fa3_C::get_scheduler_metadata": lambda *_: _zeros(1),
    "_vllm_fa3_C::fwd": _attend,
}


def install():
    import flashinfer.gemm

    import vllm.vllm_flash_attn.flash_attn_interface  # noqa: F401
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16, ll_fp32w
    from vllm.third_party.flashmla import flash_mla_interface

    launches.skip_deep_gemm(card.small(90), **DEEP_GEMM)
    launches.skip_flashinfer(card.small(90))
    flashinfer.gemm.fp8_blockscale_gemm_sm90 = _product
    flash_mla_interface.flash_mla_cuda = _FlashMla
    for name, operator in _OPERATORS.items():
        torch.library.impl(name, "CPU", operator)
    for module in (ll_bf16, ll_fp32w):
        module.validate_common_gemm_inputs = _nothing  # It wants CUDA tensors.
    skip_top_k_sampler()
    # Without torch.compile, which needs the card.
    torch.cond = lambda test, yes, no, operands: (yes if test else no)(*operands)


def skip_top_k_sampler():
    """Only vLLM's warm-up takes this kernel, whose launcher asks the driver."""
    from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton

    for module in (topk_topp_sampler, topk_topp_triton):
        module.apply_top_k_top_p_triton = lambda logits, *_, **__: logits


def _product(input, weight, **_):
    return input.new_zeros(len(input), len(weight))


class _FlashMla:
    def sparse_decode_fwd(q, *_):
        return q[..., :512].contiguous(), q[..., 0].mT.float(), None, None

    def sparse_prefill_fwd(q, *_):
        return q, None, None
