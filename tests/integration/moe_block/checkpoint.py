# SPDX-License-Identifier: Apache-2.0
"""A layer's output in FP32, from its weights as a checkpoint has them.

It shares no code with the kernels or their own reference, and knows no backend.
"""

import torch

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
# The column that each nibble of an AWQ word holds.
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def _nibbles(packed):
    flat = packed.contiguous().view(torch.uint8)
    return torch.stack([flat & 15, flat >> 4], -1).flatten(-2).long()


def _awq(packed):
    inverse = torch.tensor(AWQ_ORDER).argsort()
    return _nibbles(packed).unflatten(-1, (-1, 8))[..., inverse].flatten(-2).mT


def _spread(scales, like):
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    scales = torch.atleast_2d(scales.float())
    for axis in (-1, -2):
        scales = scales.repeat_interleave(like.shape[axis] // scales.shape[axis], axis)
    return scales


def weights(checkpoint, prefix):
    """[..., rows, columns], from the parameters whose names have `prefix`."""
    own = {
        name.partition(prefix)[2]: tensor.cpu()
        for name, tensor in checkpoint.items()
        if prefix in name
    }
    scales = own.get("weight_scale", own.get("weight_scale_inv"))
    if "weight_packed" in own:
        codes = _nibbles(own["weight_packed"])
        is_fp4 = own["weight_packed"].dtype == torch.uint8
        values = torch.tensor(E2M1)[codes] if is_fp4 else codes - 8
    elif "qweight" in own:
        scales = own["scales"].mT
        if own["qweight"].shape[-1] == own["scales"].shape[-1]:  # GPTQ.
            values = _nibbles(own["qweight"].mT) - 8
        else:
            values = _awq(own["qweight"])
            values = values - _spread(_awq(own["qzeros"]), values)
    elif own["weight"].dtype == torch.uint8:
        values = torch.tensor(E2M1)[_nibbles(own["weight"])]
    else:
        values = own["weight"]
    values = values.float()
    if scales is not None:
        if values.ndim == 3 and scales.ndim < 3:  # One for each projection.
            scales = scales.view(len(values), -1, 1)
        values = values * _spread(scales, values)
    if "weight_scale_2" in own:
        second = own["weight_scale_2"].view(*values.shape[:-2], -1, 1)
        values = values * _spread(second, values)
    return values, own["bias"].float() if "bias" in own else torch.zeros(
        values.shape[:-1]
    )


def _mlp(x, up, down, text_config):
    both = torch.einsum("tk,...nk->...tn", x, up[0]) + up[1][..., None, :]
    limit = getattr(text_config, "swiglu_limit", None) or torch.inf
    if text_config.model_type == "gpt_oss":
        gate, rest = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        inner = gate * (1.702 * gate).sigmoid() * (rest + 1)
    elif text_config.model_type == "nemotron_h":
        inner = both.relu() ** 2
    elif text_config.model_type == "gemma4_text":
        gate, rest = both.chunk(2, -1)
        inner = torch.nn.functional.gelu(gate, approximate="tanh") * rest
    else:
        gate, rest = both.chunk(2, -1)
        inner = torch.nn.functional.silu(gate.clamp(max=limit)) * rest.clamp(
            -limit, limit
        )
    return inner @ down[0].mT + down[1][..., None, :]


def expected(checkpoint, text_config, x, shares):
    """[output, token, column]. `shares` is each token's weight for each expert."""
    x = x.float().cpu()
    each = _mlp(x, *(weights(checkpoint, n) for n in (".w13_", ".w2_")), text_config)
    routed = torch.einsum("te,eth->th", shares.cpu(), each)
    is_latent = getattr(text_config, "moe_latent_size", None)
    is_outside = is_latent or text_config.model_type == "qwen4_exp_text"
    if is_outside or not any("shared_expert" in name for name in checkpoint):
        return routed[None]
    parts = (weights(checkpoint, n) for n in ("up_proj.", ".down_proj."))
    shared = _mlp(x, *parts, text_config)
    for name, gate in checkpoint.items():
        if name.endswith("expert_gate.weight"):
            shared = shared * (x @ gate.float().cpu().T).sigmoid()
    return torch.stack([shared, routed])
