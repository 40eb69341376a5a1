# SPDX-License-Identifier: Apache-2.0
"""Reload INT4 weights that Humming encodes in another way, and then the first again.

python -m tests.integration.int4_encodings RESULT.json OPTIONS_JSON MODEL [WEIGHTS...]
"""

import json
import os
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.integration.moe_block import loading
from vllm_overlay.harness import models

HIDDEN, INNER, EXPERTS, GROUP = 256, 256, 8, 32


def write(directory, narrow, seed=0):
    """Weights whose names have `narrow` in them stay above -8."""
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "head_dim": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 320}
    sizes |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    quantization = {"quantization_config": models.int4_except(GROUP)}
    models.write_config(directory, sizes | quantization)
    random, layer = torch.Generator().manual_seed(seed), "model.layers.0"
    rows = {f"self_attn.{n}_proj": 128 if n in "kv" else HIDDEN for n in "qkvo"}
    for expert in range(EXPERTS):
        rows |= {
            f"mlp.experts.{expert}.{n}_proj": INNER for n in ("gate", "up", "down")
        }
    tensors = {}
    for name, count in rows.items():
        least = int(narrow in name)
        codes = torch.randint(least, 16, (count, HIDDEN), generator=random).byte()
        own = {
            "packed": (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32),
            "scale": torch.full((count, HIDDEN // GROUP), 1 / 64).bfloat16(),
            "shape": torch.tensor([count, HIDDEN]),
        }
        tensors |= {f"{layer}.{name}.weight_{n}": each for n, each in own.items()}
    dense = {"model.embed_tokens": 320, "lm_head": 320, f"{layer}.mlp.gate": EXPERTS}
    for name, count in dense.items():
        values = torch.randn(count, HIDDEN, generator=random) / HIDDEN**0.5
        tensors[f"{name}.weight"] = values.bfloat16()
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), HIDDEN)
    for name, size in (
        norms | {"self_attn.q_norm": 64, "self_attn.k_norm": 64}
    ).items():
        tensors[f"{layer}.{name}.weight"] = torch.ones(size).bfloat16()
    tensors["model.norm.weight"] = torch.ones(HIDDEN).bfloat16()
    save_file(tensors, directory / "model.safetensors")


def install_absent_card():
    """Humming converts the weights. Nothing else computes."""
    from tests.integration.absent_card import hopper, humming

    hopper.install(90)
    hopper.skip_trials({})
    humming.install()
    from humming.ops import gemm

    from vllm.utils import humming as library

    def launch(configs, inputs, **_):
        return inputs.new_zeros(len(inputs), json.loads(configs[0])["shape_n"])

    gemm._prepare_kernels_op, gemm.launch_kernel = lambda _, *configs: configs, launch
    library.may_process_input = lambda _, inputs, **__: (inputs, None, None)


def main(result, options, model, *others):
    if not loading.HAS_CARD:
        install_absent_card()
    import vllm
    from vllm.overlay.paths import linear_gemv, moe_dispatch

    defaults = {
        "skip_tokenizer_init": True,
        "max_model_len": 64,
        "max_num_seqs": 2,
        "max_logprobs": -1,
        "kv_cache_memory_bytes": 1 << 24,
        "gpu_memory_utilization": 0.01,
        "enable_prefix_caching": False,
        "kernel_config": {
            "enable_jit_warmup": False,
            "enable_flashinfer_autotune": False,
        },
    }
    llm = vllm.LLM(model, **defaults | json.loads(options))
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    paths, stages = (moe_dispatch.PATH, linear_gemv.PATH), []
    for weights in (None, *others):
        if weights:
            llm.collective_rpc("reload_weights", kwargs={"weights_path": weights})
        for path in paths:
            path.calls.clear()
        mode = runner.cudagraph_manager.dispatch(1, 1, 1, 0, max_query_len=1).cg_mode
        logprobs = decode(llm)
        calls = {path.name: path.calls.total() for path in paths}
        stages.append({"graph": mode.name, "logprobs": logprobs, "calls": calls})
        Path(result).write_text(json.dumps(stages))
    sys.stdout.flush()
    os._exit(0)  # On the absent card, vLLM's shutdown would ask the driver.


def decode(llm):
    from vllm import SamplingParams

    if not loading.HAS_CARD:  # No kernel runs, so no request would end.
        llm.collective_rpc(lambda worker: worker.model_runner._dummy_run(1))
        return None
    forced = {"allowed_token_ids": [7], "ignore_eos": True}
    sampling = SamplingParams(max_tokens=5, temperature=0, logprobs=-1, **forced)
    (answer,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, sampling, use_tqdm=False)
    return [[row[n].logprob for n in sorted(row)] for row in answer.outputs[0].logprobs]


if __name__ == "__main__":
    main(*sys.argv[1:])
