# SPDX-License-Identifier: Apache-2.0
"""Decode through `vllm.LLM`: reloading.py RESULT.json OPTIONS MODEL [OTHER_WEIGHTS]

With other weights, it goes on to reload and to sleep as an RL trainer does.
"""

import json
import os
import sys
from pathlib import Path

import torch

import vllm
from vllm_overlay.suites.deepseek_v4.model import FORCED_TOKEN


def reuse_freed_memory():
    """Fill every small block that the allocator has free, so stale pointers show."""
    torch.cuda.synchronize()
    reserved, filled = torch.cuda.memory_reserved(), []
    while torch.cuda.memory_reserved() == reserved:
        filled.append(torch.full((128,), -1, dtype=torch.int32, device="cuda"))
    return filled


def main(result, options, model, other=None):
    options = json.loads(options)
    prompt = [n * 37 % 256 for n in range(options.pop("prompt_tokens"))]
    llm = vllm.LLM(
        model,
        skip_tokenizer_init=True,
        max_num_seqs=2,
        max_logprobs=-1,
        gpu_memory_utilization=0.02,
        enable_prefix_caching=False,
        enable_sleep_mode=other is not None,
        kernel_config={"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
        **options,
    )
    forced = {"allowed_token_ids": [FORCED_TOKEN], "ignore_eos": True}
    sampling = vllm.SamplingParams(max_tokens=9, temperature=0, logprobs=-1, **forced)
    stages = {}

    def decode():
        (answer,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        # Without the first step, which is the prefill and replays no decode graph.
        rows = answer.outputs[0].logprobs[1:]
        return [[row[n].logprob for n in sorted(row)] for row in rows]

    def record(stage):
        decode()  # Eager calls, in which a new plan could replace the old state.
        filled = reuse_freed_memory()
        stages[stage] = decode()
        del filled
        Path(result).write_text(json.dumps(stages))

    record("fresh")
    if other is None:
        return
    llm.collective_rpc("reload_weights", kwargs={"weights_path": other})
    record("reloaded")
    # vLLM asserts that sleep frees memory on the card, where other engines allocate.
    memory = torch.accelerator.get_memory_info()
    torch.accelerator.get_memory_info = lambda *_: memory
    llm.sleep(level=1)
    llm.wake_up()
    record("level 1")
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    llm.collective_rpc("reload_weights")
    llm.wake_up(tags=["kv_cache"])
    record("level 2")


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # A rank's shutdown may wait for the other's.
