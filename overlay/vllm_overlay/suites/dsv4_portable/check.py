# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `dsv4-portable`."""

import subprocess
import sys
from collections.abc import Iterator

import torch

from vllm.config import VllmConfig
from vllm.models.deepseek_v4.nvidia.portable.widened import WidenedAttention
from vllm.overlay import tuner
from vllm.overlay.device import current_device
from vllm_overlay.harness.cpu import real_environment
from vllm_overlay.harness.finding import Finding
from vllm_overlay.suites.dsv4_portable import kernels, verdict

_NO_STOCK = "needs sm_90"


def findings(device: str = "cpu") -> Iterator[Finding]:
    has_stock = device == "cpu" or current_device().is_hopper
    return _beside_stock(device) if has_stock else as_at_a_start(device)


def slow_findings() -> Iterator[Finding]:
    yield on_the_gpu()


def as_at_a_start(device: str) -> Iterator[Finding]:
    from vllm.models.deepseek_v4.nvidia.portable.self_check import Kernels

    for ratio, top_k in ((4, 512), (128, 0)):
        layer = WidenedAttention(16, 128, ratio, top_k)
        with tuner.trying(VllmConfig()):
            parts = list(Kernels(layer, torch.device(device)).checks())
        wrong = [text for is_wrong, text, *_ in parts if is_wrong]
        found = "; ".join(wrong) or f"{len(parts)} parts agree"
        yield Finding(
            f"a C{ratio} layer's kernels and FP32", _NO_STOCK, found, not wrong
        )


def _beside_stock(device: str) -> Iterator[Finding]:
    ours, stock = kernels.queries(2, device)
    for what, pair in (
        ("C4 keys", kernels.compressed(512, 4, device)),
        ("C128 keys", kernels.compressed(512, 128, device)),
        ("indexer keys", kernels.compressed(128, 4, device)),
        ("indexer queries", [ours[0], stock[0]]),
    ):
        share = kernels.differing(*pair)
        what = f"{what}, bytes unlike stock's"
        yield Finding(what, "", f"{share:.2%}", share < kernels.TOLERANCE)


def on_the_gpu() -> Finding:
    what = "a small model on the GPU, distance from FP32's"
    done = subprocess.run(
        [sys.executable, "-m", verdict.__name__],
        env=real_environment(),
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if done.returncode:
        return Finding(what, _NO_STOCK, "see the error above", False)
    if not done.stdout:
        return Finding(what, _NO_STOCK, "not this GPU's path", None)
    distance = float(done.stdout.split()[-1])
    return Finding(what, _NO_STOCK, f"{distance:.3f}", distance < verdict.TOLERANCE)
