# SPDX-License-Identifier: Apache-2.0
"""Make several engines decode the same prompts, and compare what they selected."""

import statistics
from contextlib import ExitStack, contextmanager
from itertools import cycle, permutations

from vllm_overlay.suites.deepseek_v4 import model

STEPS = 24
# The order of the selected keys changes attention's rounding, which FP8 then amplifies.
# On an H100, even two runs of V4's stock indexer are 0.05 to 0.06 apart, and overlap by
# 0.8 on the long prompt. Wrong keys are 0.3 apart, and do not overlap.
TOLERANCE, MIN_OVERLAP = 0.12, 0.7


@contextmanager
def traced(start, arms, prompts):
    """Give `runs(arm, prompt or "routes")`. "wrong" is "fused", with other keys."""
    # Engines that start on different prompts share the work of compiling for them.
    orders = cycle(permutations(prompts))

    def trace(engine):
        return {
            name: engine.send("trace", model.prompt(prompts[name]), STEPS)
            for name in next(orders)
        } | {"routes": engine.send("routes")}

    with ExitStack() as stack:
        engines = {arm: stack.enter_context(start(arm)) for arm in arms}
        sent = {arm: trace(engine) for arm, engine in engines.items()}
        engines["wrong"] = engines["fused"]
        engines["wrong"].send("select_wrong_keys")
        sent["wrong"] = trace(engines["wrong"])
        yield lambda arm, name: engines[arm].wait(sent[arm][name])


def overlap(one, other):
    return len(one & other) / len(one | other)


def compare(runs, arm, name):
    """The median distance of the steps' log-probabilities, and the keys in common."""
    ours = runs(arm, name)
    stock = runs("stock-drafts" if "drafts" in arm else "stock", name)
    distance = model.distance(ours["logprobs"], stock["logprobs"])
    overlaps = [
        overlap(keys, stock["keys"][row])
        for row, keys in ours["keys"].items()
        if row in stock["keys"]
    ]
    assert len(overlaps) >= STEPS - 1
    print(
        f"{arm}, {name}: distance {distance:.4f}; {len(overlaps)} rows overlap by "
        f"{statistics.median(overlaps):.3f}, and at least {min(overlaps):.3f}"
    )
    return distance, statistics.median(overlaps)
