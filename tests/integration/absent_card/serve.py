# SPDX-License-Identifier: Apache-2.0
"""Serve a checkpoint on the absent card. The last line of output says what happened.

python -m tests.integration.absent_card.serve build|compute CAPABILITY CHECKPOINT
"""

import json
import os
import sys

from tests.integration.absent_card import card
from vllm_overlay.harness.cpu import interpret_triton
from vllm_overlay.suites.deepseek_v4 import model
from vllm_overlay.suites.dsv4_portable.pretend import forbid_hopper_libraries

STEPS = 6


def build(capability, checkpoint):
    """With vLLM's defaults: its JIT warm-up, and both kinds of CUDA graph."""
    from tests.integration.absent_card import compilers

    card.install(capability)
    compilers.install(capability)
    from vllm.overlay import tuner

    tuner.check = lambda _: None  # No kernel computes here.
    llm = start(
        checkpoint,
        max_model_len=140000,
        max_num_batched_tokens=2048,
        kv_cache_memory_bytes=1 << 29,
    )
    warm = set(compilers.built)
    generate(llm, [5001, 30], most_steps=6)  # No kernel runs, so no request ends.
    return {
        "built": list(compilers.built.values()),
        "late": [name for key, (name, _) in compilers.built.items() if key not in warm],
        "launched": +compilers.launched,
        "operators": compilers.operators,
    }


def compute(capability, checkpoint, lengths=(600, 50), chunk=256):
    interpret_triton()
    card.install(capability)
    from tests.integration.absent_card import emulation

    emulation.install()
    llm = start(
        checkpoint,
        max_model_len=4096,
        max_num_batched_tokens=chunk,
        kv_cache_memory_bytes=1 << 26,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        kernel_config={
            "enable_jit_warmup": False,
            "ir_op_priority": {"rms_norm": ["native"]},
        },
    )
    return {
        length: [[row[n].logprob for n in sorted(row)] for row in answer.logprobs]
        for length, answer in generate(llm, lengths).items()
    }


def start(checkpoint, **options):
    forbid_hopper_libraries()
    from vllm import LLM

    return LLM(
        checkpoint,
        skip_tokenizer_init=True,
        max_logprobs=-1,
        max_num_seqs=2,
        speculative_config={"method": "mtp", "num_speculative_tokens": 2},
        **options,
    )


def generate(llm, lengths, most_steps=100):
    from vllm import SamplingParams

    forced = {"allowed_token_ids": [model.FORCED_TOKEN], "ignore_eos": True}
    sampling = SamplingParams(max_tokens=STEPS, temperature=0, logprobs=-1, **forced)
    engine, answers = llm.llm_engine, {}
    for length in lengths:
        prompt = {"prompt_token_ids": model.prompt(length, seed=length)}
        engine.add_request(str(length), prompt, sampling)
    for _ in range(most_steps):
        answers |= {each.request_id: each.outputs[0] for each in engine.step()}
    return answers


if __name__ == "__main__":
    mode, capability, checkpoint = sys.argv[1:]
    result = {"build": build, "compute": compute}[mode](int(capability), checkpoint)
    print(f"\n{json.dumps(result)}", flush=True)
    os._exit(0)  # vLLM's shutdown asks the driver.
