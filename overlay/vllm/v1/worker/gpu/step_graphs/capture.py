# SPDX-License-Identifier: Apache-2.0
"""Capture the step graphs of every batch size, at start-up."""

import time
from typing import cast

import numpy as np
import torch

from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import graph_capture
from vllm.overlay.paths.step_graphs import MOST_REQUESTS, PATH
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.step_graphs.eligibility import (
    NO_MODEL_GRAPH,
    why_not_sampling,
    why_not_steps,
)
from vllm.v1.worker.gpu.step_graphs.inputs import StaticInputs
from vllm.v1.worker.gpu.step_graphs.recorder import Recorder
from vllm.v1.worker.gpu.step_graphs.replay import SamplingGraph, SizeGraphs, StepGraphs
from vllm.v1.worker.gpu.step_graphs.sampling import Sampling


def capture(runner: GPUModelRunner) -> StepGraphs | None:
    if not (models := served_graphs(runner)):
        return None
    stock_sampler = why_not_sampling(runner)

    start = time.perf_counter()
    try:
        graphs = _capture_all(runner, models, [] if stock_sampler else list(Sampling))
    except torch.OutOfMemoryError as error:
        # It may be this rank's alone, and the others would wait in a collective.
        error.add_note("To capture no step graphs, set VLLM_OVERLAY_STEP_GRAPHS=off.")
        raise
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        PATH.log("Step graphs: none", f"the capture failed: {cause}", warn=True)
        return None
    seconds = time.perf_counter() - start
    report(max(models), stock_sampler, f", captured in {seconds:.1f} s")
    return graphs


def served_graphs(runner: GPUModelRunner) -> dict[int, BatchExecutionDescriptor]:
    """The model's graphs that get step graphs. It logs why if there are none."""
    if reason := why_not_steps(runner):
        PATH.report("none", reason)
        return {}
    if not (models := _model_graphs(runner)):
        PATH.report("none", NO_MODEL_GRAPH)
    return models


def report(requests: int, stock_sampler: str | None, cost: str = "") -> None:
    halves = "inputs" if stock_sampler else "inputs and sampling"
    PATH.report(f"{halves} of up to {requests} requests{cost}")
    if stock_sampler:
        PATH.report("stock sampling", stock_sampler)


def _model_graphs(runner: GPUModelRunner) -> dict[int, BatchExecutionDescriptor]:
    """By number of requests, largest first, the FULL graph that decodes them."""
    length, found = runner.decode_query_len, {}
    most = min(cast(int, MOST_REQUESTS.read()), runner.max_num_reqs)
    for requests in range(min(most, runner.max_num_tokens // length), 0, -1):
        model = runner.cudagraph_manager.dispatch(
            requests, requests * length, length, 0, max_query_len=length
        )
        needed = [model]
        if runner.speculator is not None:
            # An eager drafter would read the host's side of the attention metadata.
            drafter = runner.speculator.prefill_cudagraph_manager.dispatch(
                requests, model.num_tokens, length, 0, max_query_len=length
            )
            needed.append(drafter)
        if all(each.cg_mode == CUDAGraphMode.FULL for each in needed):
            found[requests] = model
    return found


def _capture_all(
    runner: GPUModelRunner,
    models: dict[int, BatchExecutionDescriptor],
    kinds: list[Sampling],
) -> StepGraphs:
    manager = runner.cudagraph_manager
    inputs = StaticInputs(runner, max(models))
    recorder = Recorder(runner, inputs)
    # The sampler's eager runs read this, and no model has written it.
    manager.hidden_states.zero_()
    try:
        with graph_capture(runner.device, manager.capture_stream):
            sizes = {
                requests: _capture_size(recorder, requests, model, kinds)
                for requests, model in models.items()
            }
    finally:
        recorder.dismiss()
    torch.cuda.synchronize()
    # The slots that the capture used, in the opposite order.
    slots = np.array(runner.req_states.free_indices[-max(models) :])
    for requests, graphs in sizes.items():
        _verify(graphs, inputs, slots[:requests])
    # vLLM replaces its top-k workspace when a larger batch comes.
    return StepGraphs(inputs, sizes, keep=list(topk_topp_triton._BUFFERS.values()))


def _capture_size(
    recorder: Recorder,
    requests: int,
    model: BatchExecutionDescriptor,
    kinds: list[Sampling],
) -> SizeGraphs:
    """An eager run before each capture compiles the kernels."""
    recorder.dismiss()
    recorder.prepare(requests, Sampling.PLAIN.example())
    graph = torch.cuda.CUDAGraph()
    state = recorder.prepare(requests, Sampling.PLAIN.example(), graph)
    graphs = SizeGraphs(model, graph, state)
    for kind in kinds:
        recorder.finish(recorder.prepare(requests, kind.example()))
        graph = torch.cuda.CUDAGraph()
        graphs.sampling[kind] = SamplingGraph(graph, recorder.finish(state, graph))
    return graphs


def _verify(graphs: SizeGraphs, inputs: StaticInputs, slots: np.ndarray) -> None:
    """Check that an input graph's uploads still read what they should.

    That rests on vLLM uploading a pinned array as it is, and on torch never reusing
    pinned memory that a graph copies from.
    """
    batch = graphs.state.input_batch
    inputs.load(slots)
    graphs.inputs.replay()
    uploads = (
        (batch.idx_mapping, slots),
        (batch.query_start_loc, batch.query_start_loc_np),
        (batch.cu_num_logits, batch.cu_num_logits_np),
    )
    if any(found.tolist() != expected.tolist() for found, expected in uploads):
        raise RuntimeError("a replay uploaded stale values")
