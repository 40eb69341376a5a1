# SPDX-License-Identifier: Apache-2.0
"""Run a decode step from its graphs. This is all that runs while serving."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vllm.overlay.paths.step_graphs import PATH
from vllm.v1.worker.gpu.cudagraph_utils import make_cudagraph_stats
from vllm.v1.worker.gpu.step_graphs.sampling import (
    Choice,
    Sampling,
    SamplingGraph,
    choose,
)

if TYPE_CHECKING:
    from vllm.overlay.watch import Watch
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
    from vllm.v1.worker.gpu.dp_utils import DPSyncState
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import ExecuteModelState, GPUModelRunner
    from vllm.v1.worker.gpu.sample.output import SamplerOutput
    from vllm.v1.worker.gpu.step_graphs.inputs import StaticInputs
    from vllm.v1.worker.gpu.step_graphs.planned import Planned


@dataclass(frozen=True)
class SizeGraphs:
    """The graphs for one number of requests."""

    model: BatchExecutionDescriptor
    inputs: torch.cuda.CUDAGraph
    # What `execute_model` left for `sample_tokens` during the capture.
    state: ExecuteModelState
    planned: Planned | None = None
    sampling: dict[Sampling, SamplingGraph] = field(default_factory=dict)


@dataclass(frozen=True)
class _Run:
    """Consecutive steps that decode the same requests."""

    graphs: SizeGraphs
    batch: InputBatch
    sampling: Choice | None


class StepGraphs:
    """A replay gives what stock does, so it need not be every rank's choice."""

    def __init__(
        self,
        inputs: StaticInputs,
        sizes: dict[int, SizeGraphs],
        watches: tuple[Watch, Watch],
        keep: object,
    ) -> None:
        """`watches` are of what each half stands in for. The graphs point at `keep`."""
        self.inputs, self.sizes, self._keep = inputs, sizes, keep
        self._input_stages, self._sampling_stages = watches
        self._run: _Run | None = None
        self._postprocessed: torch.Tensor | None = None
        self._output_copied = torch.Event()
        self._changed: set[str] = set()

    def execute(self, runner: GPUModelRunner, step: SchedulerOutput) -> bool:
        """Do the rest of `execute_model`, or return False for stock to do it."""
        return runner.dp_size == 1 and self._execute(runner, step, None)

    def execute_as_agreed(
        self,
        runner: GPUModelRunner,
        step: SchedulerOutput,
        model: BatchExecutionDescriptor,
        agreed: DPSyncState,
    ) -> bool:
        """The same, once vLLM has settled on a graph for all data-parallel ranks."""
        graphs = self.sizes.get(len(step.num_scheduled_tokens))
        lengths = {agreed.uniform_token_count, agreed.max_query_len}
        if graphs and graphs.model == model and lengths == {runner.decode_query_len}:
            return self._execute(runner, step, agreed)
        self._run = None
        PATH.calls["stock step"] += 1
        return False

    def _execute(
        self, runner: GPUModelRunner, step: SchedulerOutput, agreed: DPSyncState | None
    ) -> bool:
        run = self._run = self._run_of(runner, step)
        if run is None:
            PATH.calls["stock step"] += 1
            return False
        PATH.count("inputs")
        batch, model, manager = run.batch, run.graphs.model, runner.cudagraph_manager
        self.inputs.block_counts.refresh()
        run.graphs.inputs.replay()
        runner.block_tables._num_dirty_rows = batch.num_reqs

        # The host's view of the lengths, for context buckets, the drafter and so on.
        computed = runner.req_states.num_computed_tokens_np[batch.idx_mapping_np]
        bounds = np.zeros(batch.num_reqs_after_padding, np.int32)
        np.add(computed, batch.num_scheduled_tokens, out=bounds[: batch.num_reqs])
        batch.num_computed_tokens_np = computed
        batch.seq_lens_cpu_upper_bound = torch.from_numpy(bounds)
        batch.has_structured_output_reqs = step.has_structured_output_requests
        # The step's output takes this list along.
        batch.req_ids = list(batch.req_ids)

        metadata = run.graphs.state.attn_metadata
        if run.graphs.planned:
            PATH.calls["planned"] += 1
            metadata = metadata | run.graphs.planned.build(runner, batch)
        if runner.uses_inputs_embeds:
            runner.model_state.prepare_inputs_embeds({}, batch, runner.req_states)

        statistics = None
        if runner.observability_config.cudagraph_metrics:
            statistics = make_cudagraph_stats(model, batch.num_tokens)
        buckets: Any = getattr(manager, "context_buckets", None)  # Another patch's.
        if buckets:
            model = buckets.select(model, batch)
        drafts = 0 if (agreed or step).skip_drafts else step.num_spec_tokens_to_schedule
        runner.kv_connector.pre_forward(step, batch, attn_metadata=metadata)
        hidden_states, inner_states = manager.run_fullgraph(model), None
        runner.kv_connector.finish_forward()
        if runner.use_aux_hidden_state_outputs:
            hidden_states, inner_states = hidden_states
        runner.execute_model_state = run.graphs.state._replace(
            input_batch=batch,
            attn_metadata=metadata,
            hidden_states=hidden_states,
            aux_hidden_states=inner_states,
            dp_sync_state=agreed,
            finished_req_ids=step.finished_req_ids,
            cudagraph_stats=statistics,
            num_spec_tokens_to_schedule=drafts,
        )
        return True

    def sample(
        self,
        runner: GPUModelRunner,
        logits: torch.Tensor,
        batch: InputBatch,
        grammar: GrammarOutput | None,
    ) -> SamplerOutput | None:
        """Do the rest of `sample` and `postprocess_sampled`, or return None."""
        run = self._run
        if run is None or run.batch is not batch:
            return None
        choice = run.sampling
        if (
            choice is None
            or grammar is not None
            or logits.shape != run.graphs.sampling[choice.kind].logits.shape
            or not self._holds(self._sampling_stages, "stock sampling")
        ):
            PATH.calls["stock sampling"] += 1
            return None
        PATH.count("sampling")
        # The last step's tokens travel to the host on another stream, from the memory
        # that this replay overwrites. They have had a whole forward pass to leave.
        self._output_copied.record(runner.output_copy_stream)
        self._output_copied.wait(runner.main_stream)
        output = run.graphs.sampling[choice.kind].replay(logits, choice)
        self._postprocessed = output.sampled_token_ids
        return output

    def has_postprocessed(self, sampled_tokens: torch.Tensor) -> bool:
        return sampled_tokens is self._postprocessed

    def _holds(self, stages: Watch, otherwise: str) -> bool:
        if stages.holds():
            return True
        if otherwise not in self._changed:
            self._changed.add(otherwise)
            PATH.report(f"{otherwise} for now", stages.change())
        return False

    def _run_of(self, runner: GPUModelRunner, step: SchedulerOutput) -> _Run | None:
        tokens = step.num_scheduled_tokens
        graphs = self.sizes.get(len(tokens))
        if graphs is None or not _is_decode(step, runner.decode_query_len):
            return None
        # A larger batch has left rows in the block tables, which stock must clear.
        if runner.block_tables._num_dirty_rows > graphs.model.num_reqs:
            return None
        # A reload can leave the model without graphs.
        if not runner.cudagraph_manager._graphs_captured:
            return None
        if not self._holds(self._input_stages, "stock steps"):
            return None
        run = self._run
        if run and not step.scheduled_new_reqs and run.batch.req_ids == list(tokens):
            return run

        requests, _ = runner.gather_batch_req_state(step, dummy_run=False)
        if requests.has_prefill:
            return None
        slots = requests.idx_mapping_np
        self.inputs.load(slots)
        batch = replace(
            graphs.state.input_batch,
            req_ids=requests.req_ids,
            idx_mapping_np=slots,
            prefill_len_np=requests.prefill_len_np,
            num_computed_prefill_tokens_np=requests.num_computed_prefill_tokens_np,
        )
        # `choose` reads the sampler, which may be another by now.
        kinds = graphs.sampling if self._sampling_stages.holds() else ()
        return _Run(graphs, batch, choose(runner.sampler, slots, kinds))


def _is_decode(step: SchedulerOutput, query_length: int) -> bool:
    """Whether every request has one new token, all its drafts, and nothing else."""
    requests, drafts = len(step.num_scheduled_tokens), query_length - 1
    scheduled_drafts = [len(ids) for ids in step.scheduled_spec_decode_tokens.values()]
    return (
        step.total_num_scheduled_tokens == requests * query_length
        and scheduled_drafts == ([drafts] * requests if drafts else [])
        and not step.scheduled_encoder_inputs
        and not step.mamba_prefill_checkpoints
        and not step.has_sync_kv_loads
    )
