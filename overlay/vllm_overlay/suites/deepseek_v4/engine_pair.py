# SPDX-License-Identifier: Apache-2.0
"""Two engines of DeepSeek-V4-Flash's depth on one GPU, timed in turn."""

import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.gpu import free_memory
from vllm_overlay.suites.deepseek_v4 import model
from vllm_overlay.suites.deepseek_v4.engine import Engine

_STEPS, _ROUNDS = 20, 3
_NEEDED_GIB = 70


def require_room(gib: int) -> None:
    if (free := free_memory() >> 30) < gib:
        raise OverlayError(
            f"the two engines take {gib} GiB, and the GPU has {free} free. Use "
            "an idle GPU of 80 GB or more."
        )


@contextmanager
def engine_pair(arms: dict[str, dict[str, str]], batch: int) -> Iterator[list[Engine]]:
    """`arms` has each engine's name and variables, stock's first."""
    require_room(_NEEDED_GIB)
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        print("Starting two engines of 43 layers. This takes minutes.", flush=True)
        work = Path(directory)
        model.write_config(work / "model")
        engines = (
            Engine(
                work / "model",
                work / f"{arm}.log",
                variables,
                max_model_len=294912,
                max_num_seqs=batch,
                kv_cache_memory_bytes=10 << 30,
                # Graphs for short prefills would double the start.
                compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY"},
            )
            for arm, variables in arms.items()
        )
        yield [stack.enter_context(engine) for engine in engines]


def time_decode(
    engines: list[Engine], tokens: int, batch: int
) -> tuple[float, float, Any]:
    """Each engine's microseconds for a step, and the second one's graph's bound."""
    prompts = [model.prompt(tokens, seed) for seed in range(batch)]
    # Side by side and untimed. Later rounds find the prompts in the prefix cache.
    for engine, answer in [(e, e.send("time_steps", prompts, _STEPS)) for e in engines]:
        engine.wait(answer)
    rounds = [
        [engine("time_steps", prompts, _STEPS) for engine in engines]
        for _ in range(_ROUNDS)
    ]
    stock, overlay = (
        statistics.median(us for us, _ in arm) for arm in zip(*rounds, strict=True)
    )
    return stock, overlay, rounds[-1][1][1]
