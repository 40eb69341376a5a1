# SPDX-License-Identifier: Apache-2.0
"""Prefill on a model that shards its queries, and note each step's shards.

python -m tests.integration.prefill_graphs.sharded RESULT.json MODEL SETUP_JSON

All of the model's Python runs on the absent card. No kernel does.
"""

import json
import os
import sys
from pathlib import Path

from tests.integration.absent_card import hopper
from tests.integration.step_graphs.engine import start


def main(result, model, setup):
    hopper.install(90)
    hopper.skip_trials({})
    from vllm import SamplingParams
    from vllm.models.deepseek_v32 import attention
    from vllm.overlay.paths.prefill_graphs import PATH
    from vllm.v1.attention.ops import shardq

    shardq.direct_cp_enabled = lambda *_: False  # It maps the other ranks' memory.
    del setup["absent_card"]
    engine = start(model, setup).llm_engine
    runner = engine.model_executor.driver_worker.worker.model_runner
    steps, execute, shard = [], runner.execute_model, attention.shard_q

    def note_step(step, *others, **options):
        before, own = PATH.calls["pieces"], {"tokens": step.total_num_scheduled_tokens}
        steps.append(own)
        outcome = execute(step, *others, **options)
        own["replayed"] = PATH.calls["pieces"] > before
        return outcome

    def note_shards(queries, metadata):
        counts = metadata.num_decode_tokens, *metadata.num_tokens_per_rank
        steps[-1]["shards"] = list(counts)
        return shard(queries, metadata)

    runner.step_graphs, runner.execute_model = None, note_step
    attention.shard_q = note_shards
    for name, length in enumerate(setup["prompts"]):
        prompt = {"prompt_token_ids": [name] * length}
        engine.add_request(str(name), prompt, SamplingParams(detokenize=False))
        engine.step()
        engine.abort_request([str(name)])
    Path(result).write_text(json.dumps(steps))
    sys.stdout.flush()
    os._exit(0)  # On the absent card, vLLM's shutdown would ask the driver.


if __name__ == "__main__":
    main(*sys.argv[1:3], json.loads(sys.argv[3]))
