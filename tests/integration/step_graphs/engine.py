# SPDX-License-Identifier: Apache-2.0
"""Play the schedule in one engine, with its step graphs off, on and broken.

python -m tests.integration.step_graphs.engine RESULT.json MODEL SETUP_JSON
"""

import json
import os
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch


def plan_on_the_host():
    """FlashAttention's builder then uploads the host's lengths, like FlashInfer's."""
    from vllm.overlay import steps
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

    stock, lengths = FlashAttentionMetadataBuilder.build, torch.ones(64).int()

    def build(builder, common_prefix_len, common_attn_metadata, **options):
        metadata = stock(builder, common_prefix_len, common_attn_metadata, **options)
        planned = common_attn_metadata.seq_lens_cpu_upper_bound
        metadata.seq_lens = lengths[: len(planned)].copy_(planned)
        return metadata

    FlashAttentionMetadataBuilder.build = build
    steps._PLANNERS = (steps.full_name(FlashAttentionMetadataBuilder),)


def start(model, setup):
    if setup.get("absent_card"):
        from tests.integration.absent_card import recording

        recording.install()
    if setup.get("digest"):
        from tests.integration.absent_card import digest

        digest.install()
    if setup.get("plans_on_host"):
        plan_on_the_host()
    import vllm
    from vllm_overlay.suites.deepseek_v4.weights import LOAD_FORMAT

    defaults = {
        "max_num_seqs": 6,
        "max_num_batched_tokens": 256,
        "max_model_len": 2048,
        "kv_cache_memory_bytes": 1 << 29,
        "gpu_memory_utilization": 0.01,
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        "kernel_config": {
            "enable_jit_warmup": False,
            "enable_flashinfer_autotune": False,
        },
        "skip_tokenizer_init": not Path(model, "tokenizer.json").exists(),
        "load_format": "auto"
        if Path(model, "model.safetensors").exists()
        else LOAD_FORMAT,
        "enable_sleep_mode": "other_weights" in setup and "absent_card" not in setup,
    }
    return vllm.LLM(model, **defaults | setup.get("options", {}))


def prepare(model, setup):
    """A started engine's model runner, and its schedule."""
    llm = start(model, setup)
    from tests.integration.step_graphs.schedule import Schedule

    worker = llm.llm_engine.model_executor.driver_worker.worker
    if setup.get("absent_card"):
        worker.sleep = worker.wake_up = lambda *_, **__: None  # They unmap GPU memory.
    # A sleep fails if the GPU's free memory falls meanwhile, and others share it.
    worker.sleep = mock.patch("torch.accelerator.get_memory_info", lambda: (0, 0))(
        worker.sleep
    )
    weights = "other_weights" in setup and (model, setup["other_weights"])
    schedule = Schedule(llm, setup["steps"], setup["longest_prompt"], weights)
    return worker.model_runner, schedule


@contextmanager
def connector_calls(runner):
    """What a KV connector is told of each step, in order."""
    connector, calls = getattr(runner.kv_connector, "kv_connector", None), []
    names = (
        "bind_connector_metadata",
        "start_load_kv",
        "finish_forward",
        "wait_for_save",
    )

    def noted(name, method):
        def call(*arguments, **options):
            requests = [
                each.split("/")[1][0] for each in options.get("request_ids", ())
            ]
            calls.append([name, requests, options.get("num_tokens")])
            return method(*arguments, **options)

        return mock.patch.object(connector, name, call)

    with ExitStack() as patches:
        for name in names if connector else ():
            patches.enter_context(noted(name, getattr(connector, name)))
        yield calls


def refusals_of_idle_graphs(runner):
    """What a start says when graphs of each half replay nothing."""
    from vllm.overlay.paths.step_graphs import PATH
    from vllm.v1.worker.gpu.step_graphs import capture

    real = capture._capture_size

    def idle(half, *arguments):
        graphs = real(*arguments)
        samplers = [each.graph for each in graphs.sampling.values()]
        for graph in [graphs.inputs] if half == "inputs" else samplers:
            graph.replay = lambda: None
        return graphs

    for half in ("inputs", "sampling"):
        with (
            mock.patch.object(capture, "_capture_size", partial(idle, half)),
            torch.inference_mode(),
        ):
            assert capture.capture(runner) is None
        yield list(PATH.decisions)[-1].reason


def main(result, model, setup):
    runner, schedule = prepare(model, setup)
    from vllm.overlay.paths.step_graphs import PATH

    graphs = getattr(runner, "step_graphs", None)

    @contextmanager
    def stale(source, start=0):
        """As it was at the start. What the last run left might happen to be right."""
        (mirror,) = (each for each in graphs.inputs._mirrors if each.source is source)
        with torch.inference_mode():
            mirror.tensor.fill_(start)
        with mock.patch.object(mirror, "refresh", lambda: None):
            yield
        mirror._uploaded = b""

    ways = {
        "off": lambda: mock.patch.object(runner, "step_graphs", None, create=True),
        "on": nullcontext,
        "stale plan": lambda: mock.patch(
            "vllm.v1.worker.gpu.step_graphs.planned.Planned.build", lambda *_: {}
        ),
        "stale blocks": lambda: stale(runner.block_tables.num_blocks),
        "stale seeds": lambda: stale(runner.sampler.sampling_states.seeds),
        "stale penalties": lambda: stale(
            runner.sampler.penalties_state.repetition_penalty, 1
        ),
    }
    runs = {}
    for way in setup["ways"]:
        PATH.calls.clear()
        # Data-parallel engines have to take the same number of steps.
        may_stop = way.startswith("stale") and "off" in runs and runner.dp_size == 1
        with ways[way](), connector_calls(runner) as connector:
            outcomes, seen = schedule.play(may_stop and runs["off"]["outcomes"])
        runs[way] = {"outcomes": outcomes, "seen": +seen, "calls": dict(PATH.calls)}
        runs[way]["connector"] = connector
        Path(result).write_text(json.dumps(runs))
    if setup.get("plans_on_host"):
        runs["refusals"] = list(refusals_of_idle_graphs(runner))
        Path(result).write_text(json.dumps(runs))
    sys.stdout.flush()
    os._exit(0)  # On the absent card, vLLM's shutdown would ask the driver.


if __name__ == "__main__":
    main(*sys.argv[1:3], json.loads(sys.argv[3]))
