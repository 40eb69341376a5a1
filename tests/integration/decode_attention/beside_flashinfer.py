# SPDX-License-Identifier: Apache-2.0
"""Attend through vLLM's FlashInfer backend, and write what happened to a JSON file.

python -m tests.integration.decode_attention.beside_flashinfer CAPABILITY CACHE FILE

The capability is the absent card's, on which only our kernels compute.
"""

import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import torch

from tests.integration.absent_card import hopper
from tests.integration.moe_block.loading import HAS_CARD
from tests.integration.step_graphs import models

# Every trial exceeds one of these.
LIMITS = {"max_num_seqs": 2, "max_model_len": 64}


def load(capability, cache):
    from vllm.model_executor.models import registry
    from vllm_overlay.harness.loading import load_model_and_config

    registry._run_in_subprocess = lambda function: function()
    options = LIMITS | {
        "attention_backend": "FLASHINFER",
        "kv_cache_dtype": cache,
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
    }
    if HAS_CARD and capability < 90:  # Hopper would otherwise take XQA.
        options["attention_config"] = {"use_trtllm_attention": False}
    with tempfile.TemporaryDirectory() as work:
        models.llama(Path(work))
        return load_model_and_config(work, **options)


def attend(tunable):
    from vllm.model_executor.kernels.attention.decode.tuning import run_with
    from vllm.overlay.paths.decode_attention import PATH

    def is_served(**changes):
        batch = replace(trial.planned, **changes)
        call = trial.module, trial.query, trial.cache, batch, output.clone()
        return chosen.attend(trial.layer, *call)

    kernels, (layer,) = tunable.kind.kernels, tunable.layers
    trial, other = (tunable._trial([150, 5, 33]) for _ in range(2))
    before, output = PATH.calls[kernels.route], run_with(kernels, trial)
    stock = run_with(None, other)
    tunable.attach(tunable.kind, {(4, 1024): [2]})
    chosen = layer.decode_attention
    decode = trial.planned.decode
    pages = getattr(getattr(decode, "wrapper", None), "_paged_kv_indices_buf", None)
    return {
        "calls": PATH.calls[kernels.route] - before,
        "errors": [trial.error(each) for each in (output, stock)],
        "caches are equal": torch.equal(trial.cache, other.cache),
        "stock's kernel": decode.kernel.value
        if hasattr(decode, "kernel")
        else "native",
        "the pages fit": pages is None or len(pages) >= len(trial.cache),
        "layout": [trial.planned.kv_cache_layout.name, trial.cache.is_contiguous()],
        "query bytes": trial.query.itemsize,
        "the layer's scales": [layer.bmm1_scale, layer.bmm2_scale],
        "served": [
            is_served(),
            is_served(causal=False),
            is_served(unplanned=None),
            is_served(mm_prefix_query_range_tensor=torch.zeros(1)),
        ],
    }


def main(capability, cache, path):
    if not HAS_CARD:
        hopper.install_for_stock(int(capability), lambda *_: None)
        import flashinfer.decode

        # It would download Blackwell's kernels.
        flashinfer.decode.get_trtllm_gen_fmha_module = Mock
    from vllm.model_executor.kernels.attention.decode import tuning
    from vllm.overlay.device import current_device
    from vllm.overlay.reasons import predicate
    from vllm.overlay.tuner import trying
    from vllm_overlay.harness.cpu_cuda import kernels_on

    model, config = load(int(capability), cache)
    # The CPU takes less time for fewer blocks.
    device = replace(current_device(), sms=32)
    with kernels_on("cuda" if HAS_CARD else "cpu"), trying(config):
        offered = tuning.offer(config, model, device)
        result = {
            "kinds": list(map(attend, offered)),
            "refusals": [predicate(each.checks)() for each in offered if HAS_CARD],
        }
    result["limits"] = {
        "max_num_seqs": config.scheduler_config.max_num_seqs,
        "max_model_len": config.model_config.max_model_len,
    }
    Path(path).write_text(json.dumps(result))
    os._exit(0)  # vLLM's shutdown asks the driver.


if __name__ == "__main__":
    main(*sys.argv[1:])
