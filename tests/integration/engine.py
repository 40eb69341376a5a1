# SPDX-License-Identifier: Apache-2.0
"""Run a model through `vllm.LLM`: engine.py MODEL RESULT.json"""

import json
import sys
from pathlib import Path

import vllm

# A prompt of one token, and what the model is made to say after it.
TEXTS = [[token, 100 + token, 100 + token] for token in range(24)]


class Probe:
    """A worker extension."""

    def gemv_calls(self):
        methods = (
            getattr(module, "quant_method", None)
            for module in self.model_runner.get_model().modules()
        )
        kernels = {getattr(method, "moe_kernel", None) for method in methods}
        plans = (getattr(kernel, "dispatch_plan", None) for kernel in kernels)
        return [plan.gemv_calls for plan in plans if plan is not None]

    def warm_ups(self):
        registered = self.model_runner.jit_warmup_registry._registrations
        return [type(kernel).__name__ for kernel in registered]


def main(model, result):
    llm = vllm.LLM(
        model,
        max_model_len=64,
        max_num_seqs=2,
        max_num_batched_tokens=64,
        max_logprobs=-1,
        kv_cache_memory_bytes=64 << 20,
        gpu_memory_utilization=0.05,
        enable_prefix_caching=False,
        kernel_config={"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
        worker_extension_cls="engine.Probe",
    )
    rows = []
    # One request at a time, of one token, so that every MoE call has M=1. The output
    # is forced, so that all engines decode the same text.
    for text in TEXTS:
        sampling = vllm.SamplingParams(
            max_tokens=len(text), logprobs=-1, allowed_token_ids=text[-1:]
        )
        prompt = {"prompt_token_ids": text[:1]}
        (answer,) = llm.generate(prompt, sampling, use_tqdm=False)
        for step in answer.outputs[0].logprobs:
            rows.append([step[index].logprob for index in sorted(step)])
    probes = {name: llm.collective_rpc(name)[0] for name in ("gemv_calls", "warm_ups")}
    Path(result).write_text(json.dumps({"logprobs": rows} | probes))


if __name__ == "__main__":
    main(*sys.argv[1:])
