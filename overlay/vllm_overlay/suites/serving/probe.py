# SPDX-License-Identifier: Apache-2.0
"""A vLLM worker extension for models with random weights, in either arm."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm_overlay.harness import random_weights  # noqa: F401 (registers a load format)
from vllm_overlay.harness.timing import bytes_per_microsecond

# Far more than all the layers add to a token.
_EMBEDDING_SIZE = 1e4


class RoutingProbe:
    """Its methods are called through the server's `/collective_rpc`."""

    model_runner: Any
    _routes: dict[MoERunner, list[torch.Tensor]]

    def decisions(self) -> list[str]:
        """What each fast path has decided in this worker, and why."""
        if find_spec("vllm.overlay") is None:
            return []
        from vllm.overlay.paths import fast_paths

        return [str(each) for path in fast_paths() for each in path.decisions]

    def spread_routing(self) -> None:
        """Make a token's experts depend on the token.

        vLLM's dummy embeddings vanish beside what attention adds, which is much the
        same for every token.
        """
        for module in self.model_runner.get_model().modules():
            if type(module) is VocabParallelEmbedding:
                generator = torch.Generator(module.weight.device).manual_seed(0)
                module.weight.data.normal_(0, _EMBEDDING_SIZE, generator=generator)

    def floor(self, experts: str) -> dict[str, float]:
        """The time to read a step's weights, with that many of each layer's experts."""
        size = 0.0
        for module in self.model_runner.get_model().modules():
            own = sum(each.nbytes for each in module.parameters(recurse=False))
            if isinstance(module, RoutedExperts):
                size += own * float(experts) / module.moe_config.num_experts
            elif isinstance(module, ParallelLMHead) or not isinstance(
                module, VocabParallelEmbedding
            ):
                size += own
        return {"floor_us": round(size / bytes_per_microsecond(), 1)}

    def record_routing(self) -> None:
        """Keep the routes. Graph replays run no Python, so they pause meanwhile."""
        graphs = self.model_runner.cudagraph_manager
        self._had_graphs, graphs._graphs_captured = graphs._graphs_captured, False
        modules = self.model_runner.get_model().modules()
        self._routes = {each: [] for each in modules if isinstance(each, MoERunner)}
        for layer, calls in self._routes.items():
            layer.router.set_capture_fn(lambda ids, to=calls: to.append(ids.clone()))
            if layer.is_monolithic:  # It shows the router its logits, and no routes.
                layer.router.prepare_monolithic_logits = partial(_route, layer, calls)

    def recorded_routing(self, tokens: str) -> dict[str, Any]:
        """Stop recording, and give each layer's routes for the last `tokens` tokens."""
        self.model_runner.cudagraph_manager._graphs_captured = self._had_graphs
        routes = []
        for layer, calls in self._routes.items():
            layer.router.set_capture_fn(None)
            vars(layer.router).pop("prepare_monolithic_logits", None)
            routes.append(torch.cat(calls)[-int(tokens) :].tolist())
        return {"experts": layer.moe_config.num_experts, "routes": routes}


def _route(
    layer: MoERunner, to: list[torch.Tensor], logits: torch.Tensor
) -> torch.Tensor:
    to.append(logits.topk(layer.moe_config.experts_per_token).indices)
    return logits
