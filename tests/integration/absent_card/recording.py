# SPDX-License-Identifier: Apache-2.0
"""Graphs that replay on the absent card, for a small model with dense attention.

As on a GPU, a replay runs none of the Python around the launches. It repeats each
launch with the very tensors and numbers that it had during the capture.
"""

from functools import partial
from types import FunctionType

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.integration.absent_card import card, operators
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
        # Not always this one: an operator may have ended a piece, and begun the next.
        return Graph.current.record(partial(operator, *arguments, **options or {}))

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
    flash_attn.flash_attn_varlen_func = kernel(operators.attend)
    flash_attn.reshape_and_cache_flash = kernel(operators.store)
    flash_attn.get_scheduler_metadata = lambda **_: None
    _flashinfers_sampler()
    operators.install()
    # They took `tl.exp` before the interpreter replaced it.
    for module in (chunk_delta_h, chunk_o, chunk_scaled_dot_kkt, fused_recurrent):
        module.exp = lambda x: tl.exp(x)
    # The interpreter's loop counters are Python's integers.
    chunk_delta_h.range = lambda end: (tl.full((), n, tl.int32) for n in range(end))


def _flashinfers_sampler():
    """As on a GPU, it draws from torch's generator, and each kernel in its own way."""
    from flashinfer import sampling

    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
    from vllm.v1.worker.gpu.sample import sampler

    def draw(kernel, logits, k, p):
        assert Graph.current is None, "a graph would freeze the generator's state"
        torch.rand(kernel)
        kept = apply_top_k_top_p_pytorch(logits.float().clone(), k, p)
        sums = kept.softmax(1).nan_to_num(1).cumsum(1)
        return torch.searchsorted(sums, torch.rand(len(sums), 1) * sums[:, -1:]).int()

    sampler.flashinfer_sampler_supported = lambda: True
    for name, fake in {
        "top_p_sampling_from_probs": lambda x, p, **_: draw(1, x.log(), None, p),
        "top_k_sampling_from_probs": lambda x, k, **_: draw(2, x.log(), k, None),
        "top_k_top_p_sampling_from_logits": lambda x, k, p, **_: draw(3, x, k, p),
    }.items():
        # With FlashInfer's globals, it passes for FlashInfer's own and not a wrapper.
        own = FunctionType(fake.__code__, vars(sampling), closure=fake.__closure__)
        setattr(sampling, name, own)
