# SPDX-License-Identifier: Apache-2.0
"""Run vLLM's own step on made-up requests, and record its launches in CUDA graphs."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from vllm.compilation.cudagraph_pool import capture_outside_cumem_pool, capture_pool
from vllm.overlay import steps
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.kv_connector import NO_OP_KV_CONNECTOR
from vllm.v1.worker.gpu.model_runner import (
    BatchReqState,
    ExecuteModelState,
    GPUModelRunner,
)
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.step_graphs.inputs import StaticInputs
from vllm.v1.worker.gpu.step_graphs.planned import LeftToTheHost, Planned, split
from vllm.v1.worker.gpu.step_graphs.sampling import Draw, SamplingGraph

_PREFIX = "_step_graphs_"


class _Sampler(Sampler):
    """A sampler over another's state, with `draw` in FlashInfer's place."""

    def __init__(self, sampler: Sampler, draw: Callable[..., torch.Tensor]) -> None:
        self.__dict__.update(sampler.__dict__)
        self._draw = draw

    def _sample_random(
        self, logits: torch.Tensor, *others: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        *_, top_k, top_p, by_flashinfer = others
        if by_flashinfer:
            return self._draw(logits, top_k, top_p), logits
        return super()._sample_random(logits, *others)


class Recorder(GPUModelRunner):
    """A second runner over the first one's state, which never runs the model.

    A capture starts where a replay branches off `execute_model`, and ends where the
    model's graph would launch. So it holds whatever vLLM launches in between.
    """

    # Neither other engines nor a connector may hear of the made-up requests.
    dp_size = 1

    def __init__(self, runner: GPUModelRunner, inputs: StaticInputs) -> None:
        self.__dict__.update(runner.__dict__)
        self.step_graphs = None
        self.uses_inputs_embeds = False
        self.kv_connector = NO_OP_KV_CONNECTOR
        self.attn_groups, self._planned_groups = split(runner)
        if steps.replays_metadata(runner):
            self.model_state = LeftToTheHost(runner.model_state)
        # What the step that was last prepared has left to the host.
        self.planned: Planned | None = None
        self._inputs = inputs
        self._graph: torch.cuda.CUDAGraph | None = None
        self._until_model = ExitStack()
        self.cudagraph_manager = copy.copy(runner.cudagraph_manager)
        self.cudagraph_manager.graphs = dict.fromkeys(
            runner.cudagraph_manager.graphs,
            SimpleNamespace(replay=self._until_model.close),
        )
        # A step's tokens are still on their way to the host while the next step's
        # input graph runs, so the two halves do not share a memory pool.
        self._pools: dict[str, tuple[int, int]] = defaultdict(
            torch.cuda.graph_pool_handle
        )

    def prepare(
        self,
        requests: int,
        parameters: SamplingParams,
        graph: torch.cuda.CUDAGraph | None = None,
        length: int = 1,
    ) -> ExecuteModelState:
        """Admit requests anew and prepare their decode step, eagerly or in a graph."""
        self._graph = graph
        with self._until_model:
            self.execute_model(self._decode_step(requests, parameters, length))
        return self.execute_model_state

    def finish(
        self, state: ExecuteModelState, logits: torch.Tensor, captures: bool
    ) -> SamplingGraph:
        """Sample for the requests last admitted. Without `captures`, do so eagerly."""
        batch, first = state.input_batch, torch.cuda.CUDAGraph()
        tokens = logits.new_zeros(len(logits), dtype=torch.int64)
        draws: list[Draw] = []
        recording = ExitStack()

        def record(graph: torch.cuda.CUDAGraph) -> None:
            recording.close()
            recording.enter_context(
                self._recording(graph if captures else None, "sampling")
            )

        def draw(scaled: torch.Tensor, *filters: torch.Tensor) -> torch.Tensor:
            # Or the graphs of each size would keep their own logits alive.
            logits.copy_(scaled)
            top_k, top_p = filters
            draws.append(Draw(top_k, top_p, tokens, torch.cuda.CUDAGraph()))
            record(draws[0].rest)
            return tokens

        with recording:
            record(first)
            output: SamplerOutput
            if batch.num_draft_tokens:
                output = self.rejection_sampler(logits, batch)
            else:
                output = _Sampler(self.sampler, draw)(logits, batch)
            self.postprocess_sampled(
                batch.idx_mapping,
                output.sampled_token_ids,
                output.num_sampled,
                output.num_rejected,
                batch.query_start_loc,
            )
        return SamplingGraph(logits, first, output, *draws)

    def dismiss(self) -> None:
        """Remove the requests, last first, which restores the order of free slots."""
        for request in reversed(list(self.req_states.req_id_to_index)):
            self._remove_request(request)

    def gather_batch_req_state(
        self, scheduler_output: SchedulerOutput, dummy_run: bool
    ) -> tuple[BatchReqState, int | None]:
        """`execute_model` calls this first after the branch."""
        requests, uniform = super().gather_batch_req_state(scheduler_output, dummy_run)
        # A graph freezes the host's bound on the lengths, so give it the largest.
        longest = max(1, self.max_model_len - self.decode_query_len)
        self.req_states.num_computed_tokens_np[requests.idx_mapping_np] = longest
        pinned = self._inputs.load(requests.idx_mapping_np)
        # The host reads that array too, and the GPU is the one to write it.
        torch.cuda.current_stream().synchronize()
        self._until_model.enter_context(self._recording(self._graph, "inputs"))
        return requests._replace(idx_mapping_np=pinned), uniform

    def prepare_attn(
        self, input_batch: InputBatch
    ) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        tables, slots = super().prepare_attn(input_batch)
        if any(self._planned_groups):
            self.planned = Planned(self._planned_groups, tables, slots)
        return tables, slots

    @contextmanager
    def _recording(
        self, graph: torch.cuda.CUDAGraph | None, half: str
    ) -> Iterator[None]:
        capturing = nullcontext() if graph is None else self._capturing(graph, half)
        with self._inputs.in_place_of_sources(), capturing:
            yield

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph, half: str) -> Iterator[None]:
        """Unlike `torch.cuda.graph`, this does not empty the caches for each graph."""
        mode = torch.cuda.get_sync_debug_mode()
        with (
            capture_outside_cumem_pool(),
            capture_pool(self._pools[half], self.vllm_config) as pool,
        ):
            graph.capture_begin(pool)
            # torch then refuses a synchronisation before it can spoil the stream.
            with warnings.catch_warnings(action="ignore"):  # "A prototype feature".
                torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                graph.capture_end()

    def _decode_step(
        self, requests: int, parameters: SamplingParams, length: int
    ) -> SchedulerOutput:
        """Each request has a computed prompt of that length, in the null block."""
        step = SchedulerOutput.make_empty()
        step.total_num_scheduled_tokens = requests * self.decode_query_len
        for name in (f"{_PREFIX}{number}" for number in range(requests)):
            step.num_scheduled_tokens[name] = self.decode_query_len
            if drafts := self.decode_query_len - 1:
                step.scheduled_spec_decode_tokens[name] = [0] * drafts
            step.scheduled_new_reqs.append(
                NewRequestData(
                    req_id=name,
                    prompt_token_ids=[0] * length,
                    mm_features=[],
                    sampling_params=parameters,
                    pooling_params=None,
                    block_ids=([0],) * self.block_tables.num_kv_cache_groups,
                    num_computed_tokens=length,
                    lora_request=None,
                    prefill_token_ids=[0] * length,
                )
            )
        return step
