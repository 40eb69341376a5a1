# SPDX-License-Identifier: Apache-2.0
"""Check the graphs at start-up. Each function raises if a replay is wrong."""

import numpy as np
import torch

from vllm.v1.worker.gpu.model_runner import ExecuteModelState
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.step_graphs.inputs import StaticInputs
from vllm.v1.worker.gpu.step_graphs.recorder import Recorder
from vllm.v1.worker.gpu.step_graphs.replay import SizeGraphs
from vllm.v1.worker.gpu.step_graphs.sampling import Choice, Sampling

# Not that of the capture.
_LENGTH = 3


def uploads(graphs: SizeGraphs, inputs: StaticInputs, slots: np.ndarray) -> None:
    """An input graph's uploads must still read what they should.

    That rests on vLLM uploading a pinned array as it is, and on torch never reusing
    pinned memory that a graph copies from.
    """
    batch = graphs.state.input_batch
    inputs.load(slots)
    graphs.inputs.replay()
    pairs = (
        (batch.idx_mapping, slots),
        (batch.query_start_loc, batch.query_start_loc_np),
        (batch.cu_num_logits, batch.cu_num_logits_np),
    )
    if any(found.tolist() != expected.tolist() for found, expected in pairs):
        raise RuntimeError("a replay uploaded stale values")


def against_an_eager_step(recorder: Recorder, graphs: SizeGraphs) -> None:
    """For each kind of sampling that draws by a request's own seed."""
    requests = graphs.state.input_batch.num_reqs
    kinds = [kind for kind in graphs.sampling if not kind.is_flashinfers]
    for kind in kinds or [Sampling.PLAIN]:
        recorder.dismiss()
        eager = recorder.prepare(requests, kind.example(), length=_LENGTH)
        expected = [each.tolist() for each in _inputs(eager)]
        for each in _inputs(graphs.state):
            each.zero_()
        graphs.inputs.replay()
        if [each.tolist() for each in _inputs(graphs.state)] != expected:
            raise RuntimeError("a replay's inputs differ from an eager step's")
        if not kinds:
            return
        graph = graphs.sampling[kind]
        random = torch.Generator(graph.logits.device).manual_seed(0)
        logits = torch.empty_like(graph.logits).normal_(generator=random)
        found = _tokens(graph.replay(logits, Choice(kind)))
        # Sampling has changed the requests, so they come anew.
        recorder.dismiss()
        eager = recorder.prepare(requests, kind.example(), length=_LENGTH)
        if found != _tokens(recorder.finish(eager, logits, False).output):
            raise RuntimeError("a replay's tokens differ from an eager step's")


def _inputs(state: ExecuteModelState) -> list[torch.Tensor]:
    batch = state.input_batch
    tokens = batch.input_ids, batch.positions, *state.slot_mappings_by_layer.values()
    return [
        *(batch.seq_lens, batch.query_start_loc, batch.logits_indices),
        *(each[: batch.num_tokens] for each in tokens),
    ]


def _tokens(output: SamplerOutput) -> list[list[int]]:
    rows = output.sampled_token_ids.tolist(), output.num_sampled.tolist()
    return [row[:count] for row, count in zip(*rows, strict=True)]
