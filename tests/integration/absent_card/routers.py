# SPDX-License-Identifier: Apache-2.0
"""vLLM's routing operators in torch. Of equal scores, the first expert wins."""

import torch


def best(scores, count):
    return scores.sort(descending=True, stable=True).indices[..., :count]


def _choose(weights, ids, scores, renormalize, bias=None, factor=1.0, chosen=None):
    if chosen is None:
        chosen = best(scores if bias is None else scores + bias, ids.shape[1])
    own = scores.gather(1, chosen.long())
    weights.copy_(own / own.sum(1, keepdim=True) if renormalize else own).mul_(factor)
    ids.copy_(chosen)


def softmax(weights, ids, _rows, logits, renormalize, bias=None, *_):
    _choose(weights, ids, logits.float().softmax(1), renormalize, bias)


def sigmoid(weights, ids, _rows, logits, renormalize, bias=None, factor=1.0, *_):
    _choose(weights, ids, logits.float().sigmoid(), renormalize, bias, factor)


def softplus(weights, ids, _rows, logits, renormalize, factor, bias=None, *hashing):
    scores = torch.nn.functional.softplus(logits.float()).sqrt()
    tokens, table = (*hashing, None, None)[:2]
    chosen = None if table is None else table[tokens.long()]
    _choose(weights, ids, scores, renormalize, bias, factor, chosen)


def grouped(logits, groups, kept, top_k, renormalize, factor, bias, *_):
    scores = logits.float().sigmoid()
    keys = (scores + bias).unflatten(1, (groups, -1))
    allowed = torch.zeros(keys.shape[:2], dtype=torch.bool)
    allowed.scatter_(1, best(keys.topk(2).values.sum(2), kept), True)
    chosen = best(keys.where(allowed[..., None], -torch.inf).flatten(1), top_k)
    weights, ids = torch.empty(chosen.shape), chosen.int()
    _choose(weights, ids, scores, renormalize, None, factor, chosen)
    return weights, ids


def install():
    from vllm.model_executor.layers.fused_moe.router import fused_topk_bias_router

    fused_topk_bias_router.can_use_dsv4_topk = lambda *_: False
    operators = {
        "topk_softmax": softmax,
        "topk_sigmoid": sigmoid,
        "topk_softplus_sqrt": softplus,
        "grouped_topk": grouped,
    }
    for name, operator in operators.items():
        torch.library.impl(f"_moe_C::{name}", "CPU", operator)
