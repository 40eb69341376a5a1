# SPDX-License-Identifier: Apache-2.0
"""Serve a model on an absent H200, with the backends that vLLM picks by itself.

python -m tests.integration.absent_card.hopper MODEL OPTIONS_JSON

No kernel is built or run. A model that has weights is reloaded once. The last line of
output says which kernels were captured, and whose memory the reload freed.
"""

import gc
import json
import os
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.integration.absent_card import card, compilers, libraries, machete
from tests.marks import is_offered
from vllm_overlay.suites.moe_dispatch.block_models import has_block

OURS = ("moe_block", "moe_gemv", "indexer_", "portable_")
captured = Counter()
# The memory that each captured launch of our kernels points at.
pointed_at = []


def note(name, arguments):
    if card.Graph.capturing:
        captured[name] += 1
        if name.startswith(OURS):
            tensors = filter(torch.is_tensor, arguments)
            pointed_at.extend(
                (name, StorageWeakRef(each.untyped_storage())) for each in tensors
            )


def install_for_stock(capability, note):
    gc.set_threshold(100_000)  # For speed, as in `emulate_gpu`.
    torch._dynamo.config.disable = True
    card.install(capability, "NVIDIA H200" if capability == 90 else None)
    compilers.skip_all(capability, note)
    libraries.install()
    machete.install()


def install(capability, note=note):
    install_for_stock(capability, note)
    from vllm.model_executor.kernels.hopper import nvrtc
    from vllm.overlay import timing

    timing.gpu_is_shared = lambda: False
    nvrtc.Program = lambda *_: SimpleNamespace(
        load=lambda *_: None, launch=lambda name, *_, **__: note(name, ())
    )
    with suppress(ImportError):  # An older release has no step graphs.
        from vllm.v1.worker.gpu.step_graphs import capture

        capture._verify = lambda *_: None  # It replays, and nothing was recorded.


def skip_moe_block(winning):
    """Build and check nothing. The block is timed as the faster at `winning` sizes."""
    from vllm.model_executor.layers.fused_moe.dispatch.block import (
        launch,
        start,
        timing,
    )

    def addresses(*tensors):
        note("moe_block_argument", tensors)
        return real_addresses(*tensors)

    def sample(blocks, tokens, arms):
        for arm in arms:
            arm(timing.trials(blocks, tokens)[0])
        return [[2.0], [1.0 if tokens in winning else 3.0]]

    real_addresses, launch._addresses = launch._addresses, addresses
    start.why_not_accurate = start.why_not_like_stock = lambda _: None
    timing.sample = sample


def skip_indexer_timing(least_keys):
    """The fused route is timed as the faster above `least_keys`."""
    from vllm.model_executor.kernels.attention.dsa.decode_indexer import measure, trial
    from vllm.model_executor.layers import sparse_attn_indexer

    def stock_scores(queries, *_, **__):
        note("stock_scores", ())
        return torch.zeros(queries[0].shape[:2].numel(), 1)

    def make(info, size, *rest):
        each = trial.Trial(info, size, *rest)
        each.overlap, each.time = lambda: 1, 1 if size.keys > least_keys else 3
        return each

    def sample(arms, _):
        for calls in arms:
            calls[0]()
        return [[2], [arms[1][0].__self__.time]]

    sparse_attn_indexer.fp8_fp4_paged_mqa_logits = stock_scores
    trial.POOL_PAGES = 4
    measure.random_cache = lambda _, keys: trial.random_cache("cpu", keys)
    measure.Trial, measure.sample_in_graphs = make, sample


def skip_linear_timing():
    """The linear GEMV is right, and is timed as the faster for one token."""
    from vllm.model_executor.kernels.gemv.dense import trial

    def microseconds(kind, layers, kernels, tokens, _):
        return [2, *[1 if tokens == 1 else 3] * len(kernels)]

    trial.why_not_accurate, trial.microseconds = lambda *_: None, microseconds


def skip_attention_check():
    from vllm.model_executor.kernels.attention.single_query import start

    start._why_not_accurate = lambda *_: None


def skip_mhc_check():
    from vllm.model_executor.kernels.decode_mhc import trial

    trial.error = lambda *_: 0


def alive():
    gc.collect()
    return {n for n, (_, memory) in enumerate(pointed_at) if not memory.expired()}


def skip_trials(options):
    if has_block():
        skip_moe_block(options.pop("winning", range(1, 33)))
    if is_offered("decode-attention"):
        skip_attention_check()
    if is_offered("linear-gemv"):
        skip_linear_timing()
    if is_offered("decode-mhc"):
        skip_mhc_check()
    skip_indexer_timing(options.pop("least_keys", 0))


def has_weights(model):
    return Path(model, "model.safetensors").exists()


def start(model, options):
    from vllm import LLM

    return LLM(
        model,
        skip_tokenizer_init=True,
        load_format="auto" if has_weights(model) else "dummy",
        max_model_len=options.pop("max_model_len", 2048),
        max_num_seqs=2,
        max_num_batched_tokens=256,
        kv_cache_memory_bytes=1 << 28,
        # torch.compile would need the card. It leaves MoE and attention calls whole.
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        kernel_config={"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
        disable_log_stats=False,
        **options,
    )


def main(model, options):
    install(options.pop("capability", 90))
    skip_trials(options)
    from vllm import SamplingParams
    from vllm.overlay.paths.moe_dispatch import PATH

    llm = start(model, options)
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)

    def step():
        prompt = {"prompt_token_ids": [1] * 70}
        llm.llm_engine.add_request(os.urandom(4).hex(), prompt, SamplingParams())
        # Two outputs: of the prefill, and of the decode that was scheduled behind it.
        while metric("steps")[None] < 2:
            llm.llm_engine.step()

    def metric(name):
        named = (m for m in llm.get_metrics() if m.name == f"vllm:overlay_{name}")
        return {each.labels.get("path"): each.value for each in named}

    before = alive()
    if has_weights(model):
        llm.collective_rpc("reload_weights")
    calls = PATH.calls.total()
    step()
    graphs = runner.cudagraph_manager.graphs
    result = {
        "captured": captured,
        "bounds": sorted({each.context_bound or 0 for each in graphs}),
        "active": metric("fast_path_active"),
        "steps": metric("fast_path_steps"),
        "moe calls from Python": PATH.calls.total() - calls,
        "kept": len(before),
        "freed": sorted({pointed_at[n][0] for n in before - alive()}),
    }
    print(f"\n{json.dumps(result)}", flush=True)
    os._exit(0)  # vLLM's shutdown asks the driver.


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
