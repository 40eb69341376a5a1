# SPDX-License-Identifier: Apache-2.0
"""What a server really ran: which MoE kernels, how busily, and on how many experts."""

import statistics
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.gpu import busy_percent
from vllm_overlay.harness.profiling import profiled
from vllm_overlay.harness.server import Server
from vllm_overlay.suites.serving.client import Texts, complete

PROFILED_STEPS = 8
# A kernel of each path, and how many times one MoE call launches it.
_KERNELS = {
    "moe_block_down": ("block", 1),
    "moe_gemv_down": ("gemv", 1),
    "_fwd_kernel_ep_gather": ("deepgemm", 1),
    "fused_moe_kernel": ("triton", 2),
}
_ROUTED_STEPS = 16
# The share of what uniformly random routing would touch.
_MIN_SPREAD = 0.75


def count_calls(server: Server, traces: Path, prompts: Texts) -> dict[str, int]:
    """Profile one prefill and some decode steps, graph replays included."""
    with profiled(server, traces) as trace:
        complete(server, prompts[:1], 1)
        complete(server, [prompt[:1] for prompt in prompts], PROFILED_STEPS)
    launches = trace.launches()
    calls: Counter[str] = Counter()
    for kernel, (path, each) in _KERNELS.items():
        calls[path] += launches[kernel] // each
    return dict(+calls)


@contextmanager
def gpu_load() -> Iterator[list[int]]:
    """Collect how busy the GPU is. Well below 100%, the CPU sets the pace."""
    samples: list[int] = []
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.5) and (percent := busy_percent()) is not None:
            samples.append(percent)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def experts_touched(server: Server, texts: Texts) -> float:
    """How many experts of a layer a decode step of these texts touches.

    Each text is read again as a prompt, which routes the same way.
    """
    requests = []
    for text in texts:
        call_probe(server, "record_routing")
        complete(server, [text], 1)
        recorded = call_probe(server, "recorded_routing", str(_ROUTED_STEPS))
        requests.append(recorded["routes"])
    return checked_spread(requests, recorded["experts"])


def checked_spread(requests: list[list[Texts]], experts: int) -> float:
    """The ids are by request, layer and step. Refuse routes that crowd together."""
    steps = [
        [expert for ids in step for expert in ids]
        for layer in zip(*requests, strict=True)
        for step in zip(*layer, strict=True)
    ]
    touched = statistics.mean(len(set(step)) for step in steps)
    top_k = len(steps[0]) / len(requests)
    by_chance = experts * (1 - (1 - top_k / experts) ** len(requests))
    if touched < _MIN_SPREAD * by_chance:
        raise OverlayError(
            f"a step touches {touched:.1f} experts where chance gives {by_chance:.1f}, "
            "so the times are not a trained model's. Measure a real checkpoint."
        )
    return round(touched, 1)


def call_probe(server: Server, method: str, *arguments: str) -> Any:
    answer = server.post("/collective_rpc", {"method": method, "args": arguments})
    return answer and answer["results"][0]
