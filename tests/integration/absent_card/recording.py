# SPDX-License-Identifier: Apache-2.0
"""Graphs that replay on the absent card, for a small model with dense attention.

As on a GPU, a replay runs none of the Python around the launches. It repeats each
launch with the very tensors and numbers that it had during the capture.
"""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.integration.absent_card import card
from vllm_overlay.harness.cpu import interpret_triton


class Graph(TorchDispatchMode):
    current = None

    def __init__(self):
        super().__init__()
        self.launches = []

    def capture_begin(self, *_, **__):
        Graph.current, card.Graph.capturing = self, True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        Graph.current, card.Graph.capturing = None, False

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        if operator.namespace == "vllm":  # Python that launches other things.
            with self:
                key = torch._C.DispatchKey.CPU
                return operator._op_dk(key, *arguments, **options or {})
        return self.record(partial(operator, *arguments, **options or {}))

    def record(self, launch):
        self.launches.append((launch, result := launch()))
        return result

    def replay(self):
        for launch, result in self.launches:
            for new, old in zip(*map(tree_leaves, (launch(), result)), strict=True):
                if torch.is_tensor(old) and new.data_ptr() != old.data_ptr():
                    old.copy_(new)
                elif isinstance(new, torch.ScriptObject):  # A collective's.
                    torch.distributed.Work.unbox(new).wait()


class Capture:
    def __init__(self, graph, *_, **__):
        self.graph = graph

    def __enter__(self):
        self.graph.capture_begin()

    def __exit__(self, *_):
        self.graph.capture_end()


def kernel(function):
    """A graph records the whole function as one launch."""

    def launch(*arguments, **options):
        call = partial(function, *arguments, **options)
        with _disable_current_modes():
            return Graph.current.record(call) if Graph.current else call()

    return launch


def install():
    interpret_triton()
    card.install(90, "NVIDIA H200")
    torch._dynamo.config.disable = True
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, Capture
    import triton.language as tl
    from triton.language.extra import cuda
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import GridExecutor

    from vllm.third_party.flash_linear_attention.ops import (
        chunk_delta_h,
        chunk_o,
        chunk_scaled_dot_kkt,
        fused_recurrent,
    )
    from vllm.v1.attention.backends import flash_attn
    from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton

    launch = kernel(GridExecutor.__call__)

    # The interpreter would show a grid function pointers, where a GPU shows tensors.
    def with_grid(executor, *arguments, **options):
        if callable(executor.grid):
            named = dict(zip(executor.arg_names, arguments, strict=False))
            executor.grid = executor.grid(named | options)
        return launch(executor, *arguments, **options)

    GridExecutor.__call__ = with_grid
    Autotuner._bench = lambda *_, **__: [0]
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None

    # Its programs wait for each other, and the interpreter runs one at a time.
    def top_k_top_p(logits, k, p, **_):
        return topk_topp_sampler.apply_top_k_top_p_pytorch(logits, k, p)

    for module in (topk_topp_sampler, topk_topp_triton):
        module.apply_top_k_top_p_triton = top_k_top_p
    flash_attn.flash_attn_varlen_func = kernel(_attend)
    flash_attn.reshape_and_cache_flash = kernel(_store)
    flash_attn.get_scheduler_metadata = lambda **_: None
    torch.library.impl("_C::vocab_parallel_embedding", "CPU", _embed)
    torch.library.impl("_C::gdn_prefill_conv", "CPU", _convolve)
    torch.library.impl("_C::weak_ref_tensor", "CPU", torch.Tensor.detach)
    _flashinfers_sampler()
    _flashinfers_norms()
    # They took `tl.exp` before the interpreter replaced it.
    for module in (chunk_delta_h, chunk_o, chunk_scaled_dot_kkt, fused_recurrent):
        module.exp = lambda x: tl.exp(x)
    # The interpreter's loop counters are Python's integers.
    chunk_delta_h.range = lambda end: (tl.full((), n, tl.int32) for n in range(end))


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


def _flashinfers_sampler():
    """As on a GPU, it draws from torch's generator, and each kernel in its own way."""
    from flashinfer import sampling

    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
    from vllm.v1.worker.gpu.sample import sampler

    def draw(kernel, logits, k, p):
        assert Graph.current is None, "a graph would freeze the generator's state"
        torch.rand(kernel)
        kept = apply_top_k_top_p_pytorch(logits.float().clone(), k, p)
        return kept.softmax(1).nan_to_num(1).multinomial(1).int()

    sampler.flashinfer_sampler_supported = lambda: True
    sampling.top_p_sampling_from_probs = lambda x, p, **_: draw(1, x.log(), None, p)
    sampling.top_k_sampling_from_probs = lambda x, k, **_: draw(2, x.log(), k, None)
    sampling.top_k_top_p_sampling_from_logits = lambda x, k, p, **_: draw(3, x, k, p)


def _store(key, value, key_cache, value_cache, slots, *_):
    rows = (slots >= 0).nonzero()[:, 0]
    where = slots[rows] // key_cache.shape[1], slots[rows] % key_cache.shape[1]
    key_cache[where], value_cache[where] = key[rows], value[rows]


def _attend(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **_):
    for request, length in enumerate(seqused_k.tolist()):
        rows = slice(*cu_seqlens_q[request : request + 2].tolist())
        keys, values = (x[block_table[request]].flatten(0, 1)[:length] for x in (k, v))
        visible = torch.ones(len(q[rows]), length).tril(length - len(q[rows])).bool()
        heads_first = (x.float().transpose(0, 1) for x in (q[rows], keys, values))
        out[rows] = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, visible, scale=softmax_scale, enable_gqa=True
        ).transpose(0, 1)
