# SPDX-License-Identifier: Apache-2.0
"""Serve a model on an absent H200, with the backends that vLLM picks by itself.

python -m tests.integration.absent_card.hopper CAPABILITY

Each line of input starts an engine in a forked process, so that all share the imports.
No kernel is built or run. A model that has weights is reloaded once. The last line of
output says which kernels were captured, and whose memory the reload freed.
"""

import gc
import importlib
import json
import os
import sys
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.integration.absent_card import card, compilers, libraries, machete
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
    from vllm.model_executor.kernels.jit import nvrtc
    from vllm.overlay import timing

    timing.gpu_is_shared = lambda: False

    def launch(name, grid, threads, words, shared_bytes=0, early=(), instead_of=None):
        """Its node takes no notice of vLLM's kernels."""
        if not instead_of:
            note(name, ())
        last[0] = node = SimpleNamespace(is_last=lambda: last[0] is node)
        return node if card.Graph.capturing else None

    last = [None]
    nvrtc.Program = lambda *_: SimpleNamespace(load=lambda *_: None, launch=launch)
    with suppress(ImportError):  # An older release has no step graphs.
        from vllm.v1.worker.gpu.step_graphs import verify

        verify.uploads = lambda *_: None  # It replays, and nothing was recorded.


def alive():
    gc.collect()
    return {n for n, (_, memory) in enumerate(pointed_at) if not memory.expired()}


def skip_trials(options):
    """Nothing is checked. Made-up clocks say where each fast path wins."""
    from vllm.model_executor.kernels.attention.dsa.decode_indexer import trial
    from vllm.model_executor.kernels.jit.kernels import Kernels
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.overlay import tuner

    winning, least_keys = (
        options.pop("winning", range(65)),
        options.pop("least_keys", 0),
    )
    clocks = {
        "Blocks": lambda tokens: tokens in winning,
        "Indexers": lambda size: size[2] > least_keys,
        "Linears": lambda tokens: tokens == 1,
        "Attentions": lambda size: size[0] == 1,
        "DeltaNets": lambda tokens: tokens == 1,
        "Heads": lambda tokens: tokens == 1,
    }

    def microseconds(tunable, size, _):
        name = type(tunable).__name__
        if name != "Linears" and (name != "Attentions" or size[0] == 1):
            for calls in tunable.arms(size):
                calls[0]()
        return [20, *[10 if clocks[name](size) else 30] * len(tunable.candidates)]

    def pack(kernels, *struct, **values):
        if type(kernels).__name__ == "Source":
            note("moe_block_argument", torch.utils._pytree.tree_leaves(values))
        return real_pack(kernels, *struct, **values)

    def stock_scores(queries, *_, **__):
        note("stock_scores", ())
        return torch.zeros(queries[0].shape[:2].numel(), 1)

    real_pack, Kernels.pack = Kernels.pack, pack
    tuner.check, tuner.microseconds = lambda _: None, microseconds
    if has_block():
        from vllm.model_executor.layers.fused_moe.dispatch.block.tuning import Blocks

        Blocks.why_not_member = lambda *_: None
    sparse_attn_indexer.fp8_fp4_paged_mqa_logits = stock_scores
    random_cache, trial.POOL_PAGES = trial.random_cache, 4
    trial.random_cache = lambda _, keys: random_cache("cpu", keys)
    trial.Trial.overlap = lambda _: 1


def has_weights(model):
    return Path(model, "model.safetensors").exists()


def start(model, options):
    from vllm import LLM
    from vllm.model_executor.models import registry

    # It would import vLLM again for each architecture.
    registry._run_in_subprocess = lambda function: function()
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


def fork_engines(capability):
    answers = os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)
    install(capability)
    for name in ("entrypoints.llm", "v1.engine.core", "v1.worker.gpu.model_runner"):
        importlib.import_module(f"vllm.{name}")
    for line in sys.stdin:
        if pid := os.fork():
            print(os.waitpid(pid, 0)[1], file=answers)
            continue
        model, variables, options, log = json.loads(line)
        with open(log, "w") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        os.environ.update(variables)
        try:
            main(model, options)
        finally:
            traceback.print_exc()
            os._exit(1)


if __name__ == "__main__":
    fork_engines(int(sys.argv[1]))
