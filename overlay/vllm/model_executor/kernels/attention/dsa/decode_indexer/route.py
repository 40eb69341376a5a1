# SPDX-License-Identifier: Apache-2.0
"""Which route scores a call's decode rows, and why."""

from typing import NamedTuple

import vllm.envs as envs
from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import (
    HEAD_COUNTS,
    HEADS,
    PAGE_KEYS,
    Size,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.select import (
    MAX_KEYS,
    TOP_KS,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.tiled import (
    Tiling,
    plan_tiles,
)
from vllm.overlay import reasons
from vllm.overlay.device import Device, current_device
from vllm.overlay.reasons import Checks, Reason, predicate
from vllm.triton_utils import HAS_TRITON, triton
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales
from vllm.utils.import_utils import has_deep_gemm

HALF_PAGES = "only the fused route's CUDA kernels read blocks of 32 keys"
_NOT_HOPPER = Reason("the fused route is measured only on Hopper", reasons.USE_HOPPER)
_NOT_CALIBRATED = Reason(
    "the fused route is not calibrated for these heads, top-k and rows",
    "Unset VLLM_OVERLAY_INDEXER_CALIBRATE.",
)


class Route(NamedTuple):
    name: str
    reason: str
    # Without one, our routes score with the paged kernel.
    tiling: Tiling | None = None


def choose_route(size: Size, deep_gemm: bool = True, wins: bool | None = None) -> Route:
    """Decide for a call whose tensors have passed `eligibility`.

    `deep_gemm` says whether its layer could run stock's kernels, on a GPU that can.
    `wins` says whether calibration found the fused route faster, if there was one.
    """
    device = current_device()
    name, reason = _preferred(size, device, deep_gemm, wins)
    if name != "upstream" and (refusal := why_not_model(size, device)):
        return Route("upstream", refusal)
    if name == "tiled" and size.block_keys != PAGE_KEYS:
        return Route("upstream", HALF_PAGES)
    if name != "tiled":
        return Route(name, reason)
    tiling = plan_tiles(size, envs.VLLM_OVERLAY_INDEXER_WORKSPACE_MB << 20)
    if tiling is None:
        return Route(
            "paged", "VLLM_OVERLAY_INDEXER_WORKSPACE_MB has no room for a tile"
        )
    return Route(name, reason, tiling)


def _preferred(
    size: Size, device: Device, deep_gemm: bool, wins: bool | None
) -> tuple[str, str]:
    if (forced := envs.VLLM_OVERLAY_INDEXER_BACKEND) != "auto":
        return forced, reasons.setting("VLLM_OVERLAY_INDEXER_BACKEND", forced)
    if not deep_gemm:
        return "tiled", "the layer does without DeepGEMM"
    if not device.capability:
        return "upstream", reasons.NOT_NVIDIA
    if not (has_deep_gemm() and device.capability >= 90):
        return "tiled", "DeepGEMM cannot run here"
    if envs.VLLM_BATCH_INVARIANT:
        return "upstream", reasons.BATCH_INVARIANT
    if not device.is_hopper:
        return "upstream", _NOT_HOPPER
    if wins:
        return "fused", "calibration found it the fastest"
    if wins is not None:
        return "upstream", "calibration found stock faster for some of these batches"
    if not is_benchmarked(size):
        return "upstream", _NOT_CALIBRATED
    return "fused", "it is the fastest on Hopper"


def is_benchmarked(size: Size) -> bool:
    """Whether the fused route is worth taking on Hopper with no calibration."""
    shape = size.heads, size.top_k, size.block_keys
    return shape == (HEADS, 512, PAGE_KEYS) and size.rows <= 6


@predicate
def why_not_model(size: Size, device: Device) -> Checks:
    """Check what the indexer's dimensions and the card decide."""
    interpreted = HAS_TRITON and triton.knobs.runtime.interpret
    yield (
        not (interpreted or (HAS_TRITON and device.capability >= 80)),
        "there is no Triton, or no NVIDIA GPU of capability 8.0 or later",
    )
    yield mqa_logits_use_mx_scales(), "the keys have MX scales"
    yield size.heads not in HEAD_COUNTS, f"the heads are not one of {HEAD_COUNTS}"
    yield size.top_k not in TOP_KS, f"the top-k is not one of {TOP_KS}"
    yield size.keys > MAX_KEYS, f"a row may have more than {MAX_KEYS} keys"
