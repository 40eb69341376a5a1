# SPDX-License-Identifier: Apache-2.0
"""Run cases through `MoERunner`, and write what happened to a JSON file.

python -m tests.integration.moe_block.measure FILE CASE...
"""

import json
import os
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from tests.integration.moe_block import cases, checkpoint, loading

# On a CPU, compiling for another capacity takes longer than running.
SIZES = (1, 2, 8, 9, 16, 19, 32, 33, 64) if loading.HAS_CARD else (1, 35)
# Large enough for gpt-oss's clamp to matter.
GAIN = 10
# For compute-sanitizer, which has no use for CUDA graphs or for stock's kernels.
ON_GPU = loading.HAS_CARD and "ONLY_FUSED" not in os.environ


def errors(output, expected):
    from vllm.overlay.tunable import errors

    return errors(output[-len(expected) :], expected[:, : output.shape[1]]).max().item()


def measure(case):
    from vllm.model_executor.layers.fused_moe.dispatch.block import start, tuning
    from vllm.model_executor.layers.fused_moe.dispatch.block.launch import source_for
    from vllm.model_executor.layers.fused_moe.dispatch.block.reference import reference
    from vllm.model_executor.layers.fused_moe.dispatch.block.trial import Trial
    from vllm.overlay.device import current_device
    from vllm.overlay.paths.moe_dispatch import PATH
    from vllm.overlay.reasons import predicate
    from vllm.overlay.tuner import trying
    from vllm_overlay.harness.cpu_cuda import h200

    config, tensors = loading.load(case)
    (blocks,) = tuning.find_blocks(start.moe_runners(config), current_device())
    block = blocks.first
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
            return errors(output, expected)

        result = {
            "format": kind.format,
            "backend": blocks.backend(),
            "is_bf16": kind.dtype == torch.bfloat16,
            "parts": " ".join(name for name, is_taken in taken.items() if is_taken),
            "layout": kind.routed.up.layout.cpp(),
            "errors": [error(trial[:m].fused()) for m in SIZES],
            "calls": PATH.calls["block"],
            "reference": error(reference(trial)),
            "repeats": all(_repeats(trial[:m]) for m in SIZES),
        }
        result["tilings"] = [
            max(error(trial[:m].fused(choice)) for m in SIZES)
            for choice in blocks.candidates[1:]
        ]
        if case.model == "gpt-oss-20b" or (kind.shared and kind.format == "fp8-block"):
            # With a few more tiles than SMs, two blocks share each.
            small = replace(h200(), sms=kind.hidden // 16 - 1)
            with mock.patch.object(block, "device", small):
                assert source_for(kind, 5, small).tiling.down_splits == 2
                result["split"] = error(trial[:5].fused()), _repeats(trial[:5])
        if ON_GPU or not loading.HAS_CARD:
            result["fusions"] = [_fusions(trial[:m]) for m in SIZES]
        if ON_GPU and case.has_stock:
            result["stock"] = [error(trial[:m].unfused()) for m in SIZES]
            result["inaccuracy"] = predicate(blocks.checks)()
            result["tied"] = _errors_with_ties(trial, reference)
    return result


def _fusions(trial):
    """What a graph fuses from a norm to the next, if the outputs stay the same."""
    from tests.vllm.model_executor.kernels.fusions.graphs import in_a_graph, installed
    from vllm.model_executor.kernels.fusions import ops
    from vllm.model_executor.kernels.gemv.norm import RmsNorm

    if not trial.block.kind.gate:  # The twin's graphs do not record vLLM's routers.
        return None
    given, device = RmsNorm.random(trial.x), trial.x.device.type

    def call():
        x, summed = ops.norm(*given[:4], given.epsilon, given.offset)
        outputs = replace(trial, x=x, shared_x=x).call(True)()
        shared, routed = outputs if isinstance(outputs, tuple) else (None, outputs)
        last = ops.norm(routed, shared, summed, given.weight, 1e-6, 0.0)
        return x, routed, *last

    with installed(device) as counts:
        apart, fused = call(), in_a_graph(call, device)
    return sorted(counts) if all(map(torch.equal, apart, fused)) else "wrong"


def _errors_with_ties(trial, reference):
    """Against vLLM's own top-k, when every five experts have the same logit."""
    parts = trial.block.parts
    firsts = torch.arange(trial.logits.shape[1], device=trial.x.device) // 5 * 5
    trial.logits.copy_(trial.logits[:, firsts])
    gate = parts.gate.tensors.values if parts.gate else None
    for each in (gate, parts.router.biases):
        if each is not None:
            each.data.copy_(each[firsts])
    expected = reference(trial)
    return [errors(trial[:m].fused(), expected) for m in SIZES]


def _shares(trial):
    weights, ids = trial.stock_routes()
    return torch.zeros_like(trial.logits).float().scatter_add(1, ids.long(), weights)


def _repeats(trial):
    """With no GPU, threads take their turns in the other order each time."""
    first = trial.fused()
    if not ON_GPU:
        return torch.equal(first, trial.fused())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = trial.fused()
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
