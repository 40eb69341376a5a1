# SPDX-License-Identifier: Apache-2.0
"""Alter a model's second MoE layer, and write what its block then does to a JSON file.

python -m tests.integration.moe_block.changes FILE
"""

import functools
import json
import os
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from tests.integration.moe_block import cases, loading

ROTATION = {
    "type": "hadamard",
    "head_dim": 64,
    "apply": [
        {"targets": ["re:.*layers.1.*shared_expert.down_proj$"], "location": "input"}
    ],
}
ran = []


def load(name, **quantization):
    from vllm.model_executor.layers.fused_moe.dispatch.block import start
    from vllm_overlay.harness.loading import load_model_and_config
    from vllm_overlay.suites.moe_dispatch.block_models import write_model

    case = cases.CASES[name]
    changes = dict(case.changes)
    if quantization:
        changes["quantization_config"] = changes["quantization_config"] | quantization
    with tempfile.TemporaryDirectory() as work:
        options = write_model(Path(work), case.model, 2, **changes) | case.options
        model, config = load_model_and_config(work, **options)
    return model, config, start.moe_runners(config)


def block_of(runner):
    from vllm.model_executor.layers.fused_moe.dispatch.block import tuning
    from vllm.overlay.device import current_device

    found = tuning.find_blocks([runner], current_device())
    return found[0].first if found else None


def parts_of(runner):
    """Those that a start would give to the block."""
    if (block := block_of(runner)) is None:
        return []
    kind = block.kind
    taken = {"gate": kind.gate, "top-k": kind.router.scoring.name != "GIVEN"}
    return [
        "experts",
        *(n for n, its in (taken | {"shared": kind.shared}).items() if its),
    ]


def is_served(config, runner):
    """Through the runner's own entry point."""
    from vllm.model_executor.layers.fused_moe.dispatch.block.trial import Trial
    from vllm.overlay.paths.moe_dispatch import PATH
    from vllm.overlay.tuner import trying

    with trying(config):
        trial, before = Trial.make(runner.block, 1, seed=0), PATH.calls["block"]
        shared = None if runner.shared_experts is None else trial.shared_x
        runner._forward_impl(trial.x, trial.logits, shared, trial.token_ids)
        return PATH.calls["block"] > before


def note(*_):
    ran.append(True)


def wrap(owner, name):
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments, **options):
        note()
        return original(*arguments, **options)

    return mock.patch.object(owner, name, wrapper)


@contextmanager
def recorded(model):
    from vllm.model_executor.layers.fused_moe.routed_experts_capturer import (
        bind_routed_experts_capturer,
    )

    bind_routed_experts_capturer(model, SimpleNamespace(capture=note))
    yield
    for module in model.modules():
        for name in {"routing_sink", "capture_fn"} & vars(module).keys():
            setattr(module, name, None)


def changes(model, runner):
    """By name, a function that returns a context in which it is made."""
    mlp, layer = runner.shared_experts._layer, runner.routed_experts
    kernel = layer.quant_method.moe_kernel
    everywhere = torch.nn.modules.module.register_module_forward_hook
    return {
        "gate hook": lambda: runner.gate.register_forward_hook(note),
        "gate pre-hook": lambda: runner.gate.register_forward_pre_hook(note),
        "gate forward": lambda: wrap(runner.gate, "forward"),
        "gate class": lambda: wrap(type(runner.gate), "forward"),
        "router": lambda: wrap(runner.router, "select_experts"),
        "router class": lambda: wrap(type(runner.router), "_compute_routing"),
        "router recorder": lambda: recorded(model),
        "shared hook": lambda: mlp.register_forward_hook(note),
        "shared activation": lambda: mlp.act_fn.register_forward_hook(note),
        "shared method": lambda: wrap(mlp.down_proj.quant_method, "apply"),
        "shared gate": lambda: mlp.expert_gate.register_forward_hook(note),
        "experts": lambda: wrap(layer, "forward_modular"),
        "experts method": lambda: wrap(layer.quant_method, "apply"),
        "experts backend": lambda: wrap(type(kernel.fused_experts), "apply"),
        "experts stage": lambda: wrap(runner, "_apply_quant_method"),
        "every module": lambda: everywhere(note),
    }


def outcome(config, runner, change):
    ran.clear()
    with change():
        found = {"served": is_served(config, runner), "ran": bool(ran)}
        found["at a start"] = parts_of(runner)
    return found | {"served afterwards": is_served(config, runner)}


def hooks():
    model, config, (_, runner) = load("fp8-block")
    runner.block = block_of(runner)
    found = {"unchanged": parts_of(runner), "served": is_served(config, runner)}
    for name, change in changes(model, runner).items():
        found[name] = outcome(config, runner, change)
    for name, value in (("renormalize", False), ("top_k", 2)):
        change = functools.partial(mock.patch.object, runner.router, name, value)
        found[name] = outcome(config, runner, change)
    with runner.register_forward_hook(note), wrap(runner.gate, "weight_loader"):
        found["served beside others"] = is_served(config, runner)
    return found


def monolithic():
    model, config, (_, runner) = load("gpt-oss")
    runner.block = block_of(runner)
    experts = runner.routed_experts.quant_method.moe_kernel.fused_experts
    if not loading.HAS_CARD:  # Its kernels need the card.
        module = sys.modules[type(experts).__module__]
        module.triton_kernel_moe_forward = lambda hidden_states, *_, **__: hidden_states
    return outcome(config, runner, lambda: recorded(model))


def rotation():
    from vllm.model_executor.parameter import SharedWeightParameter

    # The loader cannot fill a rotation's matrix, which nothing here reads.
    with mock.patch.object(SharedWeightParameter, "data", torch.zeros(1)):
        groups = {"config_groups": {"rotation": ROTATION}}
        *_, runners = load("fp8-channel", transform_config=groups)
    return [parts_of(runner) for runner in runners]


def later_layer():
    """Stock computes the second layer in a way that no predicate sees."""
    from vllm.model_executor.layers.fused_moe.dispatch.block import start
    from vllm.model_executor.layers.fused_moe.dispatch.block.trial import Trial
    from vllm.overlay import tuner
    from vllm.overlay.paths.moe_dispatch import PATH

    _, config, runners = load("gpt-oss")
    stock = Trial.unfused if loading.HAS_CARD else Trial.fused

    def unfused(trial):
        return stock(trial).roll(int(trial.block.runner is runners[1]), -1)

    with (
        mock.patch.object(Trial, "unfused", unfused),
        mock.patch.object(tuner, "check", lambda _: None),
        mock.patch.dict(os.environ, VLLM_OVERLAY_MOE_BACKEND="block"),
    ):
        tuner.tune(PATH, start.offer, config, None)
    return [runner.block is not None for runner in runners]


def main(path):
    loading.prepare_card()
    results = {}
    for case in (hooks, monolithic, rotation, later_layer):
        try:
            results[case.__name__] = case()
        except Exception:
            results[case.__name__] = traceback.format_exc()
    Path(path).write_text(json.dumps(results))
    os._exit(0)  # On the absent card, vLLM's shutdown would ask the driver.


if __name__ == "__main__":
    main(sys.argv[1])
