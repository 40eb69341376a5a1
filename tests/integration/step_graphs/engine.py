# SPDX-License-Identifier: Apache-2.0
"""Play the schedule in one engine, with its step graphs off, on and broken.

python -m tests.integration.step_graphs.engine RESULT.json MODEL SETUP_JSON
"""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock


def start(model, setup):
    if setup.get("absent_card"):
        from tests.integration.absent_card import recording

        recording.install()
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


def main(result, model, setup):
    runner, schedule = prepare(model, setup)
    from vllm.overlay.paths.step_graphs import PATH

    graphs = getattr(runner, "step_graphs", None)

    def stale(source):
        (mirror,) = (each for each in graphs.inputs._mirrors if each.source is source)
        return mock.patch.object(mirror, "refresh", lambda: None)

    ways = {
        "off": lambda: mock.patch.object(runner, "step_graphs", None, create=True),
        "on": nullcontext,
        "stale blocks": lambda: stale(runner.block_tables.num_blocks),
        "stale seeds": lambda: stale(runner.sampler.sampling_states.seeds),
    }
    runs = {}
    for way in setup["ways"]:
        PATH.calls.clear()
        with ways[way]():
            outcomes, seen = schedule.play()
        runs[way] = {"outcomes": outcomes, "seen": +seen, "calls": dict(PATH.calls)}
        Path(result).write_text(json.dumps(runs))
    sys.stdout.flush()
    os._exit(0)  # On the absent card, vLLM's shutdown would ask the driver.


if __name__ == "__main__":
    main(*sys.argv[1:3], json.loads(sys.argv[3]))
