# SPDX-License-Identifier: Apache-2.0
"""Compile small models as vLLM does, and compare each range with the uncompiled model.

python -m tests.integration.step_fusions.compiled FILE CASE...
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from tests.integration.absent_card import compilers
from tests.integration.moe_block import loading
from vllm_overlay.harness import models

SMALL = {
    **{"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64},
    **{"vocab_size": 128, "max_position_embeddings": 1024},
    **{"quantization_config": None, "num_experts_per_tok": None},
}


def family(architecture, kind, **more):
    return (
        SMALL
        | {"architectures": [f"{architecture}ForCausalLM"], "model_type": kind}
        | more
    )


# A configuration, vLLM's options, and the calls of each operator in a small step.
CASES = {
    "qwen3": (family("Qwen3", "qwen3"), {}, {"norm": 4, "rope": 2}),
    "fp8-cache": (
        family("Qwen3", "qwen3"),
        {"kv_cache_dtype": "fp8"},
        {"norm": 4, "rope": 2},
    ),
    # On the Transformers backend, which rotates in torch's own operations.
    "llama": (family("Llama", "llama"), {"model_impl": "transformers"}, {"norm": 4}),
    # Its norms add 1, and Inductor fuses them in pairs.
    "gemma3": (
        family("Gemma3", "gemma3_text", tie_word_embeddings=True),
        {},
        {"rope": 2},
    ),
    # It scales before each add.
    "granite": (family("Granite", "granite", residual_multiplier=0.5), {}, {"rope": 2}),
}


def attend(layer, query, key, value, cache, metadata, output, **_):
    """With no batch, vLLM's attention gives zeros. This shows the queries and keys."""
    keys = (key + value).repeat_interleave(query.shape[1] // key.shape[1], 1)
    return output.copy_(query.to(output.dtype) * layer._q_scale + keys)


def spy(owner, name):
    call = getattr(owner, name)
    return mock.patch.object(owner, name, autospec=True, side_effect=call)


def measure(name, work):
    from tests.integration.linear_gemv.measure import _without_the_absent_card
    from vllm import ir
    from vllm.model_executor.kernels.fusions import codegen
    from vllm.model_executor.kernels.fusions.tuning import offer
    from vllm.model_executor.layers.attention import Attention
    from vllm.overlay import tuner
    from vllm.overlay.paths.step_fusions import PATH
    from vllm.overlay.tunable import errors
    from vllm_overlay.harness.loading import load_model_and_config

    dimensions, options, _ = CASES[name]
    models.write_config(work, dimensions)
    model, config = load_model_and_config(work, **options)
    device, random = next(model.parameters()).device, torch.Generator().manual_seed(0)
    for own, weight in model.named_parameters():
        if "norm" in own:
            weight.data.copy_(torch.rand(weight.shape, generator=random) + 0.5)
    for layer in model.modules():
        if isinstance(layer, Attention):
            layer.impl.forward = attend
            layer._q_scale.fill_(0.25)
    config.kernel_config.ir_op_priority.set_default()
    ir.set_default_torch_wrap(True)
    tuner.tune(PATH, offer, config, model)

    def error(tokens):
        inputs = (
            torch.arange(tokens, device=device),
            torch.arange(tokens, device=device) * 3,
        )
        model(*inputs)  # The first call compiles every range, and times kernels.
        PATH.calls.clear()
        with spy(CachingAutotuner, "run") as run:
            output, calls = model(*inputs), dict(PATH.calls)
        overlaps = any(n.args[0].triton_meta["launch_pdl"] for n in run.call_args_list)
        with mock.patch.object(model.model, "do_not_compile", True):
            return errors(output, model(*inputs)).max().item(), calls, overlaps

    with _without_the_absent_card(), tuner.trying(config), spy(codegen, "mark") as mark:
        ranges = config.compilation_config.compile_ranges_endpoints
        found = {tokens: error(tokens) for tokens in (65, 64, 2)}
        return {"ranges": ranges, "marks": mark.call_count} | found


def main(path, *names):
    # Dynamo lists torch's functions once, and the absent card replaces some.
    torch.compile(lambda x: torch.neg(x), backend="eager")(torch.ones(1))
    with mock.patch.object(compilers, "_uninitialised"):
        loading.prepare_card()
    torch._dynamo.config.disable = False
    os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"
    results = {}
    for name in names:
        with tempfile.TemporaryDirectory() as work:
            results[name] = measure(name, Path(work))
    Path(path).write_text(json.dumps(results))
    os._exit(0)  # vLLM's shutdown asks the driver.


if __name__ == "__main__":
    main(*sys.argv[1:])
