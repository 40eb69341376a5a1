# SPDX-License-Identifier: Apache-2.0
"""Time the steps of one `vllm.LLM`, with its step graphs off and on in turn."""

import itertools
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from vllm.entrypoints.llm import LLM
from vllm.overlay.paths.step_graphs import PATH
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.step_graphs import capture_step_graphs
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.suites.deepseek_v4.weights import LOAD_FORMAT

_PROMPT_TOKENS, _STEPS, _ROUNDS = 32, 48, 3
# In a changing batch, one request ends and another begins after this many steps.
_CHANGE_EVERY = 4
# The host's speed drifts, so the arms take many short turns at a changing batch.
_TURNS, _TURN_STEPS = 48, 2 * _CHANGE_EVERY


class Probe:
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        self._llm = LLM(
            str(model),
            skip_tokenizer_init=True,
            load_format=LOAD_FORMAT,
            max_model_len=8192,
            max_num_batched_tokens=2048,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=4 << 30,
            # With a fixed cache size, this only has to be free at the start.
            gpu_memory_utilization=0.02,
            kernel_config={
                "enable_jit_warmup": False,
                "enable_flashinfer_autotune": False,
            },
            **options,
        )
        self._engine = self._llm.llm_engine
        (self._runner,) = self._llm.collective_rpc(lambda worker: worker.model_runner)
        self._names = map(str, itertools.count())

    def has_graphs(self) -> bool:
        return self._runner.step_graphs is not None

    @torch.inference_mode()
    def cost(self) -> dict[str, float]:
        """Capture them again beside the first ones, now that nothing compiles."""
        torch.cuda.empty_cache()
        free, start = torch.cuda.mem_get_info()[0], time.perf_counter()
        self._spare = capture_step_graphs(self._runner)
        seconds = round(time.perf_counter() - start, 1)
        torch.cuda.empty_cache()
        return {"seconds": seconds, "mib": (free - torch.cuda.mem_get_info()[0]) >> 20}

    def compare(self, batch: int) -> dict[str, Any]:
        """Each figure is a pair of medians, off and on. The first round is untimed."""
        arms: list[dict[str, list[float]]] = [defaultdict(list), defaultdict(list)]
        for _ in range(1 + _ROUNDS):
            texts = []
            for arm, graphs in zip(arms, (None, self._runner.step_graphs), strict=True):
                PATH.calls.clear()
                with mock.patch.object(self._runner, "step_graphs", graphs):
                    host, steady, text = self._steady(batch)
                    replays = PATH.calls["sampling"]
                arm["host_us"].append(host)
                arm["steady_us"].append(steady)
                texts.append(text)
            if texts[0] != texts[1] or replays < _STEPS:
                raise OverlayError(
                    f"at batch {batch}, {replays} of {_STEPS} steps replayed, and the "
                    f"tokens {'match' if texts[0] == texts[1] else 'differ'}."
                )
        for turn, microseconds in enumerate(self._changing(batch)):
            arms[turn % 2]["changing_us"].append(microseconds)
        return {
            name: [round(statistics.median(arm[name][1:]), 1) for arm in arms]
            for name in arms[0]
        } | {"replays": replays}

    def _steady(self, batch: int) -> tuple[float, float, list[list[int]]]:
        """A step's microseconds in the runner and in all, and the tokens."""
        requests = [self._add(seed, _STEPS + 8) for seed in range(batch)]
        for _ in range(4):
            self._engine.step()
        with self._host_time() as calls:
            start = time.perf_counter()
            for _ in range(_STEPS):
                self._engine.step()
            whole = time.perf_counter() - start
        tokens = self._drain()
        host = sum(calls) / _STEPS
        return 1e6 * host, 1e6 * whole / _STEPS, [tokens[name] for name in requests]

    def _changing(self, batch: int) -> Iterator[float]:
        """A step's microseconds in all, with newcomers' prefills: off, on, off, ..."""
        tokens, seeds = 2 * _TURNS * _TURN_STEPS + 8, itertools.count()
        requests = [self._add(next(seeds), tokens) for _ in range(batch)]
        self._engine.step()
        for graphs in (None, self._runner.step_graphs) * _TURNS:
            with mock.patch.object(self._runner, "step_graphs", graphs):
                torch.cuda.synchronize()
                start = time.perf_counter()
                for step in range(_TURN_STEPS):
                    if step % _CHANGE_EVERY == 0:
                        self._engine.abort_request([requests.pop(0)])
                        requests.append(self._add(next(seeds), tokens))
                    self._engine.step()
                torch.cuda.synchronize()
                yield 1e6 * (time.perf_counter() - start) / _TURN_STEPS
        self._engine.abort_request(requests)
        self._drain()

    def _add(self, seed: int, tokens: int) -> str:
        vocabulary = range(self._runner.vocab_size)
        prompt = random.Random(seed).choices(vocabulary, k=_PROMPT_TOKENS)
        greedy = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
        name = next(self._names)
        self._engine.add_request(name, {"prompt_token_ids": prompt}, greedy)
        return name

    def _drain(self) -> dict[str, list[int]]:
        tokens = {}
        while self._engine.has_unfinished_requests():
            for output in self._engine.step():
                tokens[output.request_id] = output.outputs[0].token_ids
        for _ in range(2):  # What was scheduled ahead, and the runner's clean-up.
            self._engine.step()
        return tokens

    @contextmanager
    def _host_time(self) -> Iterator[list[float]]:
        """Collect the seconds of each call. Neither method waits for the GPU."""
        calls: list[float] = []

        def timed(name: str) -> Any:
            method = getattr(self._runner, name)

            def call(*arguments: Any) -> Any:
                start = time.perf_counter()
                result = method(*arguments)
                calls.append(time.perf_counter() - start)
                return result

            return mock.patch.object(self._runner, name, call)

        with timed("execute_model"), timed("sample_tokens"):
            yield calls
