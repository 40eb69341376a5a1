# SPDX-License-Identifier: Apache-2.0
"""The cases that tests, `check` and `bench planner` run."""

import random
from dataclasses import replace

from vllm_overlay.suites.msa_planner.case import Case


def benchmarks() -> dict[str, Case]:
    """With MiniMax-M3's four index heads, and the tiles that MSA would choose."""
    generator = random.Random(0)
    contexts = [generator.randint(1024, 65536) for _ in range(256)]
    prompts = [generator.randint(16, 256) for _ in range(63)]

    def prefill(qo_lens: list[int], kv_lens: list[int]) -> Case:
        offsets = [kv - qo for qo, kv in zip(qo_lens, kv_lens, strict=True)]
        return Case(qo_lens, kv_lens, qo_tile=256, kv_tile=128, qo_offsets=offsets)

    return {
        "prefill-8k": prefill([8192], [8192]),
        "prefill-64": prefill([*prompts, 8192], [*prompts, 8192]),
        "uniform-256": Case([1] * 256, [8192] * 256),
        "uniform-2048": Case([1] * 2048, [8192] * 2048),
        "one-head-256": Case([1] * 256, contexts, heads=1),
        "mixed-256": prefill([1] * 255 + [8192], [*contexts[:255], 8192]),
        "adaptive-256": Case([1] * 256, contexts, splits=-2),
        "fallback": Case([1] * 300, [*contexts, *contexts[:44]], heads=128),
    }


def seeded(seed: int, adaptive: bool) -> Case:
    """A random call. With `adaptive`, one in five goes to the adaptive planner."""
    generator = random.Random(seed)
    pick, between = generator.choice, generator.randint
    buckets = pick([148, 148, 132, 256, 1, between(1, 16), between(1, 256)])
    heads = pick([1, 1, 2, 4, 4, between(1, 64), buckets, buckets + between(1, 9)])
    batch = pick([1, between(1, 8), between(1, 64), between(1, 300 // heads + 1)])
    qo_tile, kv_tile = pick([(128, 256), (256, 128), (16, 64), (128, 1)])
    pack_factor = pick([1, 1, 1, 2, 4, 6, 8, 16])

    drafts = between(1, 8)
    queries = pick(
        [
            lambda: pack_factor,
            lambda: drafts * pack_factor,
            lambda: between(0, 3 * qo_tile),
            lambda: pick([0, 1, 1, 1, 1, 1, 1, between(1, 16 * qo_tile)]),
        ]
    )
    common = between(1, 40) * kv_tile
    keys = pick(
        [
            lambda: common,
            lambda: between(0, 4 * kv_tile),
            lambda: between(0, 300 * kv_tile),
            lambda: pick([0, common, common, 33 * kv_tile, 5000 * kv_tile]),
        ]
    )
    qo_lens = [queries() for _ in range(batch)]
    kv_lens = [keys() for _ in range(batch)]
    offsets = [between(-2 * qo_tile, length) for length in kv_lens]
    case = Case(
        qo_lens,
        kv_lens,
        heads,
        buckets,
        qo_tile,
        kv_tile,
        causal=pick([True, True, False]),
        qo_offsets=pick([None, offsets]),
        splits=pick([1, 1, 1, 1, 2, 4, 8, between(1, 32)]),
        pack_factor=pack_factor,
        all_outputs=pick([True, False]),
    )
    if adaptive and seed % 5 == 0:
        # With few buckets, stock's fixed task lists overflow and its plans are void.
        return replace(case, buckets=between(64, 256), splits=-pick([2, 4, 16, 64]))
    return case
