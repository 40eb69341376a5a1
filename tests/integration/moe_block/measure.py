# SPDX-License-Identifier: Apache-2.0
"""Run cases through `MoERunner`, and write what happened to a JSON file.

python -m tests.integration.moe_block.measure FILE CASE...
"""

import json
import os
import sys
import traceback
from pathlib import Path

import torch

from tests.integration.moe_block import cases, checkpoint, loading

# On a CPU, compiling for another capacity takes longer than running.
SIZES = (1, 2, 8, 9, 16, 19, 32) if loading.HAS_CARD else (1, 19)
# Large enough for gpt-oss's clamp to matter.
GAIN = 10
# For compute-sanitizer, which has no use for CUDA graphs or for stock's kernels.
ON_GPU = loading.HAS_CARD and "ONLY_FUSED" not in os.environ


def measure(case):
    from vllm.model_executor.layers.fused_moe.dispatch.block import (
        accuracy,
        hook,
        start,
    )
    from vllm.model_executor.layers.fused_moe.dispatch.block.trial import Trial, trying
    from vllm.overlay.paths.moe_dispatch import PATH

    config, tensors = loading.load(case)
    (runner,) = hook.moe_runners(config)
    ((block,),) = start.find_blocks([runner]).values()
    kind = block.kind
    taken = {
        "gate": kind.gate,
        "top-k": kind.router.scoring.name != "GIVEN",
        "shared": kind.shared,
        "shared-gate": kind.shared_gate,
    }
    with trying(config):
        trial = Trial.make(block, SIZES[-1], seed=1, gain=GAIN)
        text_config = config.model_config.hf_text_config
        expected = checkpoint.expected(tensors, text_config, trial.x, _shares(trial))
        expected = expected.to(trial.x.device)

        def error(output):
            output = accuracy.stacked(output)
            return accuracy.errors(output, expected[:, : output.shape[1]]).max().item()

        result = {
            "format": kind.format,
            "backend": type(runner._quant_method.moe_kernel.fused_experts).__name__,
            "parts": " ".join(name for name, is_taken in taken.items() if is_taken),
            "layout": kind.routed.up.layout.cpp(),
            "errors": [error(trial[:m].fused()) for m in SIZES],
            "calls": PATH.calls["block"],
            "reference": error(accuracy.reference(trial)),
            "repeats": all(_repeats(trial[:m], accuracy.stacked) for m in SIZES),
        }
        if ON_GPU and case.has_stock:
            result["stock"] = [error(trial[:m].unfused()) for m in SIZES]
            result["inaccuracy"] = accuracy.why_not_accurate(block)
            result["tied"] = _errors_with_ties(trial, accuracy)
    return result


def _errors_with_ties(trial, accuracy):
    """Against vLLM's own top-k, when every five experts have the same logit."""
    parts = trial.block.parts
    firsts = torch.arange(trial.logits.shape[1], device=trial.x.device) // 5 * 5
    trial.logits.copy_(trial.logits[:, firsts])
    gate = parts.gate.tensors.values if parts.gate else None
    for each in (gate, parts.router.biases):
        if each is not None:
            each.data.copy_(each[firsts])
    expected = accuracy.reference(trial)
    calls = (trial[:m].fused() for m in SIZES)
    return [
        accuracy.errors(output, expected[:, :m]).max().item()
        for m, output in zip(SIZES, calls, strict=True)
    ]


def _shares(trial):
    weights, ids = trial.stock_routes()
    return torch.zeros_like(trial.logits).float().scatter_add(1, ids.long(), weights)


def _repeats(trial, stacked):
    """With no GPU, threads take their turns in the other order each time."""
    first = stacked(trial.fused())
    if not ON_GPU:
        return torch.equal(first, stacked(trial.fused()))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = stacked(trial.fused())
    return all(graph.replay() or torch.equal(first, output) for _ in range(20))


def main(path, *names):
    loading.prepare_card()
    results = {}
    for name in names:
        try:
            results[name] = measure(cases.CASES[name])
        except Exception:
            results[name] = {"failure": traceback.format_exc()}
        Path(path).write_text(json.dumps(results))
    if not loading.HAS_CARD:
        os._exit(0)  # vLLM's shutdown asks the driver.


if __name__ == "__main__":
    main(*sys.argv[1:])
