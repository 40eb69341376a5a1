# SPDX-License-Identifier: Apache-2.0
"""A model's first layers in a process of their own, for `calibrate MODEL`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from vllm.model_executor.layers.fused_moe.dispatch.eligibility import why_not_layer
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm_overlay.harness.loading import load_model
from vllm_overlay.suites.moe_dispatch.block_models import has_block
from vllm_overlay.suites.moe_dispatch.layer_kinds import kind_of, moe_runners

# Enough to get past the dense layers that many models begin with.
_LAYERS = 6


class Probe:
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        self._config = load_model(model, hf_overrides=_cut, **options)

    def layers(self) -> list[dict[str, Any]]:
        """Each kind of MoE layer once."""
        layers = list(map(self._describe, moe_runners(self._config)))
        return [each for n, each in enumerate(layers) if each not in layers[:n]]

    def calibrate(self) -> list[str]:
        from vllm.model_executor.layers.fused_moe.dispatch.block import start, timing

        lines = []
        for kind, outcome in start.recalibrate(self._config, moe_runners(self._config)):
            if isinstance(outcome, str):
                lines.append(f"{kind}: no fused block, because {outcome}.")
                continue
            sizes = timing.winning_sizes(outcome)
            choice = (
                f"runs from M={sizes[0]} to M={sizes[-1]}" if sizes else "stays off"
            )
            cells = ", ".join(f"{each:.2f}x at M={m}" for m, each in outcome.items())
            lines.append(f"{kind}: {cells}. Saved: the fused block {choice}.")
        return lines

    def _describe(self, runner: MoERunner) -> dict[str, Any]:
        kind = kind_of(runner)
        no_gemv: str | None = f"vLLM chose {kind.backend}"
        if kernel := getattr(runner.routed_experts.quant_method, "moe_kernel", None):
            no_gemv = why_not_layer(kernel, MoEShape(*kind.shape))
        return asdict(kind) | {"no_block": self._no_block(runner), "no_gemv": no_gemv}

    def _no_block(self, runner: MoERunner) -> str | None:
        if not has_block():
            return "this vLLM is too old"
        from vllm.model_executor.kernels.gemv.matrix import Unsupported
        from vllm.model_executor.layers.fused_moe.dispatch.block import hook, recognise

        try:
            recognise.recognise(runner)
        except Unsupported as reason:
            return str(reason)
        return hook.why_not_engine(self._config)


def _cut(config: Any) -> Any:
    text = config.get_text_config()
    if getattr(text, "num_hidden_layers", 0) > _LAYERS:
        text.num_hidden_layers = _LAYERS
    return config
