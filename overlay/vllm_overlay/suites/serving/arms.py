# SPDX-License-Identifier: Apache-2.0
"""How each arm's server is started."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_overlay.core import launch
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness import models
from vllm_overlay.harness.profiling import profiler_option
from vllm_overlay.harness.server import ARMS, Server
from vllm_overlay.suites.deepseek_v4 import model as deepseek_v4
from vllm_overlay.suites.serving.choices import WITHOUT
from vllm_overlay.suites.serving.client import OUTPUT_TOKENS, PROMPT_TOKENS
from vllm_overlay.suites.serving.drafters import DRAFTERS

_VARIABLES = {
    **ARMS,
    "tuned": ARMS["stock"],
    **{f"no-{patch}": variables for patch, variables in WITHOUT.items()},
}
_TOKENS = PROMPT_TOKENS + OUTPUT_TOKENS
# With a lower --max-num-seqs, vLLM captures smaller prefills than it does by default.
_DEPLOYED_REQUESTS = 256
# In MiB, for that many: their graphs, and the cache with which a hybrid model starts.
_DEPLOYED_GRAPHS, _DEPLOYED_CACHE = 2000, 5600
_LARGER_CACHES = {"qwen3.5-35b+mtp3": 6400, "qwen3.6-27b": 13600, "qwen4-35b": 5800}
_MIB = 1 << 20
# In MiB: the weights with 3 GiB for activations and graphs, and the cache of _TOKENS.
_MEMORY = {
    "qwen3-30b": (33000, 485),
    "qwen3.5-35b": (37500, 200),
    "v2-lite": (19000, 155),
    "qwen3-30b-int4": (20000, 485),
    "qwen3-30b-bf16": (61500, 485),
    "gpt-oss-20b": (17000, 250),
    "v4-flash": (49000, 1100),
    "qwen3.6-27b": (33000, 600),
    "qwen4-35b": (41000, 240),
    "gemma-4-26b": (52000, 1100),
    "nemotron-3-nano": (64000, 150),
}
# vLLM's dummy loader leaves packed integers as it finds them.
_PACKED = ("qwen3-30b-int4", "gpt-oss-20b", "v4-flash")
# As many as let both servers share an H200.
_V4: dict[str, Any] = {
    "n_routed_experts": 64,
    "expert_dtype": "fp4",
    "vocab_size": 129280,
}


@dataclass(frozen=True)
class Setup:
    model: str
    options: list[str]
    largest_batch: int
    work: Path
    # Whether a built-in model's server leaves room for others.
    shares_gpu: bool = True
    # With prefix caching and prefill graphs as by default.
    as_deployed: bool = False
    # A request's most tokens, or 0 for the model's limit, and without a shared prefix.
    longest: int = _TOKENS
    longest_uncached: int = _TOKENS
    # The further options of the arm "tuned".
    tuned: list[str] = field(default_factory=list)

    @property
    def target(self) -> str:
        """The model without its built-in drafter."""
        return self.model.partition("+")[0] if self.model in DRAFTERS else self.model

    @property
    def random_weights(self) -> bool:
        return self.target in _MEMORY

    @property
    def vocabulary(self) -> int:
        """How many token ids a prompt may use."""
        if self.target == "v4-flash":
            return int(_V4["vocab_size"])
        return int(models.DIMENSIONS.get(self.target, {}).get("vocab_size", 256))

    def how_many_fit(self, free_bytes: int) -> int:
        """Of a built-in model's servers."""
        fixed = self._memory()[0] + self.as_deployed * _DEPLOYED_GRAPHS
        return free_bytes // (fixed * _MIB + self._cache_bytes())

    def require_room_for_two(self, free_bytes: int) -> None:
        if self.how_many_fit(free_bytes) < 2:
            raise OverlayError(
                f"two servers of {self.model} do not fit in this GPU's free memory. "
                "Use a smaller model, or an idle and larger GPU."
            )

    def shifts(self, free_bytes: int, arms: list[str]) -> list[list[str]]:
        """The arms that run at once: as many as are known to fit."""
        size = max(1, self.how_many_fit(free_bytes)) if self.random_weights else 1
        return [arms[first : first + size] for first in range(0, len(arms), size)]

    def traces(self, arm: str) -> Path:
        return self.work / arm / "traces"

    def start(self, arm: str) -> Server:
        cache = {"VLLM_CACHE_ROOT": str(self.work / arm / "cache")}
        variables = _VARIABLES[arm] | cache
        model = [self.model]
        if self.random_weights:
            model = self._random_model(self.work / arm / self.target, arm == "tuned")
            variables["VLLM_SERVER_DEV_MODE"] = "1"  # For /collective_rpc.
        command = [
            *("vllm", "serve", *model),
            *self._limits(),
            profiler_option(self.traces(arm)),
            *self.options,
            *(self.tuned if arm == "tuned" else ()),
        ]
        environment = launch.environment(**variables)
        environment.pop("VLLM_OVERLAY_METRICS_ADDRESS", None)  # It is your server's.
        return Server(command, environment, self.work / f"{arm}.log")

    def _limits(self) -> list[str]:
        length = [f"--max-model-len={self.longest}"] if self.longest else []
        if self.as_deployed:
            requests = max(self.largest_batch, _DEPLOYED_REQUESTS)
            return [*length, f"--max-num-seqs={requests}"]
        return [
            *length,
            f"--max-num-seqs={self.largest_batch}",
            "--no-enable-prefix-caching",
        ]

    def _random_model(self, directory: Path, tuned: bool = False) -> list[str]:
        options = []
        if self.target == "v4-flash":
            deepseek_v4.write_config(directory, deepseek_v4.FLASH, **_V4)
            options = ["--kv-cache-dtype=fp8"]
        else:
            models.write_config(directory, models.DIMENSIONS[self.target])
        if drafter := DRAFTERS.get(self.model):
            own = drafter.speculative_config(self.target, directory / "drafter", tuned)
            options += [f"--speculative-config={json.dumps(own)}", *drafter.options]
        if self.shares_gpu:
            # A fixed size: memory profiling would count the other server's memory.
            options.append(f"--kv-cache-memory-bytes={self._cache_bytes()}")
            options.append("--gpu-memory-utilization=0.05")
        return [
            *(str(directory), *options),
            f"--load-format={'random' if self.target in _PACKED else 'dummy'}",
            "--skip-tokenizer-init",
            "--worker-extension-cls=vllm_overlay.suites.serving.probe.RoutingProbe",
        ]

    def _memory(self) -> tuple[int, int]:
        weights, cache = _MEMORY[self.target]
        more = DRAFTERS[self.model].memory if self.model in DRAFTERS else (0, 0)
        return weights + more[0], cache + more[1]

    def _cache_bytes(self) -> int:
        # Nearly all of DeepSeek-V4's is for tokens in prefill, which a step limits.
        requests = min(self.largest_batch, 10 if self.target == "v4-flash" else 1 << 20)
        own, spare = (
            math.ceil(n / _TOKENS) for n in (self.longest_uncached, self.longest)
        )
        size = (requests * own + spare) * self._memory()[1]
        least = _LARGER_CACHES.get(self.model, _DEPLOYED_CACHE)
        return max(size, self.as_deployed * least) * _MIB
