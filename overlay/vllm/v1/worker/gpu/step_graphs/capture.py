# SPDX-License-Identifier: Apache-2.0
"""Capture the step graphs of every batch size, at start-up."""

import time
from typing import cast

import numpy as np
import torch

from vllm.config import CUDAGraphMode
from vllm.overlay.device import OTHER_GPUS
from vllm.overlay.paths.step_graphs import MOST_REQUESTS, PATH
from vllm.overlay.ranks import on_any_rank
from vllm.overlay.watch import Watch
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import (
    TargetDependentARSpeculator,
)
from vllm.v1.worker.gpu.step_graphs import shortlist, verify
from vllm.v1.worker.gpu.step_graphs.eligibility import (
    NO_MODEL_GRAPH,
    why_not_sampling,
    why_not_steps,
)
from vllm.v1.worker.gpu.step_graphs.inputs import StaticInputs
from vllm.v1.worker.gpu.step_graphs.recorder import Recorder
from vllm.v1.worker.gpu.step_graphs.replay import SizeGraphs, StepGraphs
from vllm.v1.worker.gpu.step_graphs.sampling import Sampling, kinds_of
from vllm.v1.worker.gpu.step_graphs.stages import input_stages, sampling_stages

# With more drafts, fewer requests get graphs: each token keeps a row of FP32 logits.
_TOKENS_A_REQUEST = 6


def capture(runner: GPUModelRunner) -> StepGraphs | None:
    """Whatever rules a half out on one rank does so on all."""
    if reason := on_any_rank(why_not_graphs(runner)):
        PATH.report("none", reason)
        return None
    stock_sampler = on_any_rank(why_not_sampling(runner))
    models, kinds = model_graphs(runner), [] if stock_sampler else kinds_of(runner)

    start, graphs, failure = time.perf_counter(), None, None
    try:
        graphs = _capture_all(runner, models, kinds)
    # Such as too little free memory. The engine works without them.
    except Exception as error:
        cause = str(error).partition("\n")[0]
        failure = f"the capture failed ({type(error).__name__}: {cause})"
    if failure := on_any_rank(failure):
        PATH.report("none", failure, warn=True)
        return None
    seconds = time.perf_counter() - start
    report(max(models), stock_sampler, f", captured in {seconds:.1f} s")
    return graphs


def why_not_graphs(runner: GPUModelRunner) -> str | None:
    return why_not_steps(runner) or (None if model_graphs(runner) else NO_MODEL_GRAPH)


def report(requests: int, stock_sampler: str | None, cost: str = "") -> None:
    halves = "inputs" if stock_sampler else "inputs and sampling"
    PATH.report(f"{halves} of up to {requests} requests{cost}")
    if stock_sampler:
        PATH.report("stock sampling", stock_sampler)


def model_graphs(runner: GPUModelRunner) -> dict[int, BatchExecutionDescriptor]:
    """By number of requests, largest first, the FULL graph that decodes them."""
    length, found = runner.decode_query_len, {}
    limit = cast(int, MOST_REQUESTS.read())
    tokens = min(limit * _TOKENS_A_REQUEST, runner.max_num_tokens)
    for requests in range(min(limit, runner.max_num_reqs, tokens // length), 0, -1):
        model = runner.cudagraph_manager.dispatch(
            requests, requests * length, length, 0, max_query_len=length
        )
        needed = [model]
        if isinstance(runner.speculator, TargetDependentARSpeculator):
            # Run eagerly, it would read the host's side of the target's attention
            # metadata. Other drafters build their own.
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
    stream = runner.cudagraph_manager.capture_stream
    inputs = StaticInputs(runner, max(models))
    recorder = Recorder(runner, inputs)
    # FP32 holds a head's logits exactly, whatever their type.
    rows = max(models) * runner.decode_query_len if kinds else 0
    logits = torch.zeros(
        rows, runner.vocab_size, dtype=torch.float32, device=runner.device
    )
    if Sampling.FLASHINFER in kinds:
        shortlist.warm_up(logits)
    # Not vLLM's `graph_capture`, which ends in a collective that a failure could miss.
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            sizes = {
                requests: _capture_size(recorder, requests, model, kinds, logits)
                for requests, model in models.items()
            }
            if OTHER_GPUS.read() == "1":
                for requests in {min(sizes), max(sizes)}:
                    verify.against_an_eager_step(recorder, sizes[requests])
    finally:
        recorder.dismiss()
    torch.cuda.synchronize()
    # The slots that the capture used, in the opposite order.
    slots = np.array(runner.req_states.free_indices[-max(models) :])
    for requests, graphs in sizes.items():
        verify.uploads(graphs, inputs, slots[:requests])
    sampling = sampling_stages(runner) if kinds else []
    watches = Watch(input_stages(runner)), Watch(sampling)
    # vLLM replaces its top-k workspace when a larger batch comes.
    return StepGraphs(inputs, sizes, watches, list(topk_topp_triton._BUFFERS.values()))


def _capture_size(
    recorder: Recorder,
    requests: int,
    model: BatchExecutionDescriptor,
    kinds: list[Sampling],
    logits: torch.Tensor,
) -> SizeGraphs:
    """An eager run before each capture compiles the kernels."""
    recorder.dismiss()
    recorder.prepare(requests, Sampling.PLAIN.example())
    graph = torch.cuda.CUDAGraph()
    state = recorder.prepare(requests, Sampling.PLAIN.example(), graph)
    graphs = SizeGraphs(model, graph, state, recorder.planned)
    logits = logits[: requests * recorder.decode_query_len]
    for kind in kinds:
        recorder.finish(recorder.prepare(requests, kind.example()), logits, False)
        graphs.sampling[kind] = recorder.finish(state, logits, True)
    return graphs
