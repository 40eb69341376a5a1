# SPDX-License-Identifier: Apache-2.0
"""Play the step graphs' schedule under the shadow, with prefill graphs on and broken.

python -m tests.integration.prefill_graphs.engine RESULT.json MODEL SETUP_JSON
"""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from tests.integration.step_graphs.engine import prepare


def faults(runner):
    from vllm.v1.worker.gpu.prefill_graphs import linear_attention, packing

    tables, pack = runner.block_tables, linear_attention.pack
    compute = tables.compute_slot_mappings

    def pads_into_the_cache(*arguments, **options):
        slots = compute(*arguments, **options)
        return slots.clamp_(min=0)

    def forgets(to, starts, is_decode, has_state, checkpoints):
        pack(to, starts, is_decode, has_state & False, checkpoints)

    def skips(to, checkpoints, pack=packing._pack_checkpoints):
        pack(to, [])

    return {
        "no replay": lambda: mock.patch.dict(
            graphs := runner.cudagraph_manager.prefill_graphs.manager.graphs,
            dict.fromkeys(graphs, mock.Mock()),
        ),
        "padding has slots": lambda: mock.patch.object(
            tables, "compute_slot_mappings", pads_into_the_cache
        ),
        "no initial state": lambda: mock.patch.object(
            linear_attention, "pack", forgets
        ),
        "no checkpoints": lambda: mock.patch.object(
            packing, "_pack_checkpoints", skips
        ),
    }


def main(result, model, setup):
    runner, schedule = prepare(model, setup)
    import torch

    from tests.integration.prefill_graphs.shadow import Shadow
    from vllm.overlay.paths.prefill_graphs import PATH

    runner.step_graphs = None  # They would notice the shadow, and step aside anyway.
    for name, parameter in runner.get_model().named_parameters():
        if name.endswith("dt_bias"):
            parameter.data.fill_(-5)  # Or a state would fade within a few tokens.
    hook = runner.get_model().register_forward_hook
    ways = faults(runner) | {"on": nullcontext, "hooked": lambda: hook(lambda *_: None)}
    runs = {}
    for way in setup["ways"]:
        PATH.calls.clear()
        shadow = Shadow(runner)
        shadow.execute = torch.inference_mode()(shadow.execute)
        with ways[way](), shadow.installed():
            _, seen = schedule.play()
        runs[way] = {
            "seen": +(seen + shadow.seen),
            "calls": dict(PATH.calls),
            "decisions": list(map(str, PATH.decisions)),
            "output errors": sorted(shadow.output_errors),
            "cache errors": sorted(shadow.cache_errors),
        }
        Path(result).write_text(json.dumps(runs))
        # A fault shows soon.
        schedule.steps, schedule.weights = setup["steps"] // 3, None
    sys.stdout.flush()
    os._exit(0)  # On the absent card, vLLM's shutdown would ask the driver.


if __name__ == "__main__":
    main(*sys.argv[1:3], json.loads(sys.argv[3]))
