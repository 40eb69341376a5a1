# SPDX-License-Identifier: Apache-2.0
"""Prefill two requests on an absent H200, and say on the last line what the host did.

python -m tests.integration.absent_card.prefill MODEL OPTIONS_JSON
"""

import cProfile
import json
import os
import pstats
import sys

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.integration.absent_card import hopper

# In chunks of 256. From the third step, the first decodes beside the other's prefill.
PROMPTS, STEPS = (400, 600), 4
work = []


def note(name, arguments):
    tensors = filter(torch.is_tensor, tree_leaves(arguments))
    work.append(f"{name} {[tuple(each.shape) for each in tensors]}")


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        if not operator.is_view:
            note(operator, (arguments, options))
        return operator(*arguments, **options or {})


def skip_autotuning():
    def run(tuner, *arguments, **options):
        return tuner.fn.run(*arguments, **options | tuner.configs[0].all_kwargs())

    triton.runtime.Autotuner.run = run


def prefill(engine, watcher):
    from vllm import SamplingParams

    names = [os.urandom(4).hex() for _ in PROMPTS]
    for name, length in zip(names, PROMPTS, strict=True):
        engine.add_request(name, {"prompt_token_ids": [1] * length}, SamplingParams())
    work.clear()
    with watcher:
        for _ in range(STEPS):
            engine.step()
    done = work.copy()
    engine.abort_request(names)
    for _ in range(2):  # What was scheduled ahead, and the runner's clean-up.
        engine.step()
    return done


def main(model, options):
    if os.environ.get("VLLM_OVERLAY_DISABLE") == "all":
        hopper.install_for_stock(90, note)
    else:
        hopper.install(90, note)
        hopper.skip_trials(options)
    skip_autotuning()
    engine = hopper.start(model, options | {"enable_prefix_caching": False}).llm_engine
    prefill(engine, Operators())
    result = {"work": prefill(engine, Operators())}
    profile = cProfile.Profile()
    prefill(engine, profile)
    result["calls a step"] = pstats.Stats(profile).total_calls / STEPS
    print(f"\n{json.dumps(result)}", flush=True)
    os._exit(0)  # vLLM's shutdown asks the driver.


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
