# SPDX-License-Identifier: Apache-2.0
"""Run DeepSeek-V4 through `vllm.LLM`, and watch the CUDA graphs that it replays."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from vllm.config import CUDAGraphMode
from vllm.entrypoints.llm import LLM
from vllm.sampling_params import SamplingParams
from vllm_overlay.harness.busy import time_busy
from vllm_overlay.suites.deepseek_v4.model import FORCED_TOKEN
from vllm_overlay.suites.deepseek_v4.weights import LOAD_FORMAT

_HOOKS = "vllm.model_executor.kernels.attention.dsa.decode_indexer.hooks"
# Longer than the host takes to launch a whole model's graph.
_LAUNCH_CYCLES = 10_000_000


class Probe:
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        defaults = {"load_format": LOAD_FORMAT, "max_num_batched_tokens": 8192}
        self._llm = LLM(
            str(model),
            skip_tokenizer_init=True,
            kv_cache_dtype="fp8",
            max_logprobs=-1,
            # With a fixed cache size, this only has to be free at the start.
            gpu_memory_utilization=0.02,
            kernel_config={
                "enable_jit_warmup": False,
                "enable_flashinfer_autotune": False,
            },
            **defaults | options,
        )
        (self._runner,) = self._llm.collective_rpc(lambda worker: worker.model_runner)
        self._graphs = self._runner.cudagraph_manager

    def routes(self) -> dict[str, int]:
        """The indexer's calls so far, by route. Stock keeps no count."""
        return dict(sys.modules[_HOOKS].calls) if _HOOKS in sys.modules else {}

    def time_steps(self, prompts: list[list[int]], steps: int) -> tuple[float, Any]:
        """The GPU's microseconds for a decode step of all, and that graph's bound."""
        timed = []

        def replay(run: Callable[..., Any], descriptor: Any) -> Any:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(_LAUNCH_CYCLES)
            start.record()
            output = run(descriptor)
            end.record()
            if descriptor.num_reqs >= len(prompts):
                timed.append((start, end, _bound(descriptor)))
            return output

        with self._around("run_fullgraph", replay):
            self._generate(prompts, steps)
        torch.cuda.synchronize()
        times = (1000 * start.elapsed_time(end) for start, end, _ in timed)
        return statistics.median(times), timed[len(timed) // 2][2]

    def time_prefill(self, prompt: list[int]) -> float:
        """Microseconds from sending a prompt to its first token, host time included."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._generate([prompt], 1)
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end)

    def time_prefill_busy(self, prompt: list[int]) -> float:
        """The part of that time in which the GPU works."""
        return time_busy(lambda: self._generate([prompt], 1))

    def trace(self, prompt: list[int], steps: int) -> dict[str, Any]:
        """Decode a forced text, so that all engines see the same.

        `keys` has the last C4 layer's selection, by position and the tokens that the
        step held up to there. `graphs` has each FULL replay's bound and length.
        """
        buffers = self._runner.input_buffers
        model = self._runner.get_model()
        selected = getattr(model, "language_model", model).model.topk_indices_buffer
        trace: dict[str, Any] = {"keys": {}, "graphs": [], "piecewise": 0}

        def record() -> int:
            rows = int(buffers.query_start_loc[1])
            tokens = buffers.input_ids[:rows].tolist()
            for row, position in enumerate(buffers.positions[:rows].tolist()):
                keys = set(selected[row].tolist()) - {-1}
                trace["keys"][position, *tokens[: row + 1]] = keys
            return int(position) + 1

        def full(run: Callable[..., Any], descriptor: Any) -> Any:
            output = run(descriptor)
            trace["graphs"].append((_bound(descriptor), record()))
            return output

        def piecewise(run: Callable[..., Any], *arguments: Any) -> Any:
            output = run(*arguments)
            trace["piecewise"] = record()
            return output

        with (
            self._around("run_fullgraph", full),
            self._around("run_pw_graph", piecewise),
        ):
            (answer,) = self._generate(
                [prompt], steps, logprobs=-1, allowed_token_ids=[FORCED_TOKEN]
            )
        rows = answer.outputs[0].logprobs
        trace["logprobs"] = [[row[n].logprob for n in sorted(row)] for row in rows]
        return trace

    def select_wrong_keys(self) -> None:
        """From now on, each indexer prefers the keys that it should rank last."""
        for name, weight in self._runner.get_model().named_parameters():
            if "indexer.weights_proj" in name:
                weight.data.neg_()

    def bucket_cost(self) -> dict[str, float]:
        """Capture the graphs that have a bound once more, beside the first ones."""
        twins = [each for each in self._graphs.graphs if _bound(each)]
        self._replaced = [self._graphs.graphs.pop(twin) for twin in twins]
        start = time.perf_counter()
        with (
            mock.patch.object(
                self._graphs, "_capture_descs", {CUDAGraphMode.FULL: twins}
            ),
            mock.patch.dict(os.environ, VLLM_OVERLAY_STEP_GRAPHS="off"),
        ):
            size = self._runner.capture_model()
        seconds = round(time.perf_counter() - start, 1)
        return {"graphs": len(twins), "seconds": seconds, "mib": size >> 20}

    def _around(self, method: str, wrapper: Callable[..., Any]) -> Any:
        wrapped = partial(wrapper, getattr(self._graphs, method))
        return mock.patch.object(self._graphs, method, wrapped)

    def _generate(self, prompts: list[list[int]], steps: int, **options: Any) -> Any:
        sampling = SamplingParams(
            max_tokens=steps, temperature=0, ignore_eos=True, **options
        )
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self._llm.generate(requests, sampling, use_tqdm=False)


def _bound(descriptor: Any) -> int | None:
    return getattr(descriptor, "context_bound", None)
