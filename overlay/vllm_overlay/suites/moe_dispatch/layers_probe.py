# SPDX-License-Identifier: Apache-2.0
"""A model's first layers in a process of their own, for `calibrate MODEL`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from vllm.model_executor.layers.fused_moe.dispatch.eligibility import why_not_layer
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.overlay import lifecycle, store, tuner
from vllm.overlay.device import current_device
from vllm.overlay.fast_path import FastPath
from vllm.overlay.paths.moe_dispatch import PATH as MOE
from vllm.overlay.paths.moe_dispatch import moe_table_directories
from vllm.overlay.reasons import Unsupported
from vllm.overlay.timing import DISTURBED, Stopwatch
from vllm_overlay.harness.engine_options import engine_options
from vllm_overlay.harness.loading import load_model_and_config
from vllm_overlay.suites.moe_dispatch import table_file
from vllm_overlay.suites.moe_dispatch.block_models import has_block
from vllm_overlay.suites.moe_dispatch.layer_kinds import kind_of, moe_runners

# Enough to get past the dense layers that many models begin with.
_LAYERS = 6


class Probe:
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        """The indexer's timing depends on the longest context, as a server has it."""
        given = engine_options(options.pop("words", ()))
        options |= {"max_model_len": None, "hf_overrides": _cut} | given
        options["ranks"] = options.pop("tensor_parallel_size", options["ranks"])
        self._model, self._config = load_model_and_config(model, **options)

    def layers(self) -> list[dict[str, Any]]:
        """Each kind of MoE layer once."""
        layers = list(map(self._describe, moe_runners(self._config)))
        return [each for n, each in enumerate(layers) if each not in layers[:n]]

    def calibrate(self) -> list[str]:
        """In the order of a start, since a layer may call what was tuned before."""
        lines = []
        for path, offer in lifecycle.offers():
            if path is MOE and not has_block():
                continue
            for tunable in tuner.offered(path, offer, self._config, self._model) or ():
                if tunable.sizes:
                    outcome = self._calibrate(path, tunable)
                    lines.append(f"{path.title} for {tunable.kind}: {outcome}.")
        return lines or ["No fast path has anything to time in it."]

    def _calibrate(self, path: FastPath, tunable: Any) -> str:
        try:
            with tuner.trying(self._config):
                tuner.check(tunable)
                speedups = tuner.measure(tunable, watch := Stopwatch())
        except Unsupported as refusal:
            return f"{path.otherwise}, because {refusal}"
        if watch.is_disturbed:
            return f"{DISTURBED}. Nothing is saved; run this again on an idle GPU"
        best = {size: max(each) for size, each in speedups.items()}
        if path is MOE:
            place = moe_table_directories()[0], current_device().name
            table_file.save_block(*place, tunable.table_key(), best)
        if path is not MOE or len(tunable.candidates) > 1:
            store.save(path, tunable, speedups)
        (choice,) = {tunable.attach(each, speedups) for each in tunable.members()}
        cells = [f"{n:.2f}x at M={m}, " for m, n in best.items() if isinstance(m, int)]
        return f"{''.join(cells)}saved as {choice or path.otherwise}"

    def _describe(self, runner: MoERunner) -> dict[str, Any]:
        kind = kind_of(runner)
        no_gemv: str | None = f"vLLM chose {kind.backend}"
        if kernel := getattr(runner.routed_experts.quant_method, "moe_kernel", None):
            no_gemv = why_not_layer(kernel, MoEShape(*kind.shape))
        return asdict(kind) | {"no_block": self._no_block(runner), "no_gemv": no_gemv}

    def _no_block(self, runner: MoERunner) -> str | None:
        if not has_block():
            return "this vLLM is too old"
        from vllm.model_executor.layers.fused_moe.dispatch.block import recognise, start

        try:
            recognise.recognise(runner)
        except Unsupported as reason:
            return str(reason)
        return start.why_not_engine(self._config, current_device())


def _cut(config: Any) -> Any:
    text = config.get_text_config()
    if getattr(text, "num_hidden_layers", 0) > _LAYERS:
        text.num_hidden_layers = _LAYERS
    return config
