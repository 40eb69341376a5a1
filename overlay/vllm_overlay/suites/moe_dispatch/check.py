# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `moe-dispatch`."""

import shutil
from collections.abc import Iterator

import torch

from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.overlay.device import current_device, why_not_device
from vllm_overlay.harness.finding import Finding
from vllm_overlay.suites.moe_dispatch.block_models import has_block
from vllm_overlay.suites.moe_dispatch.inputs import make_batch, make_weights
from vllm_overlay.suites.moe_dispatch.layer import make_layer
from vllm_overlay.suites.moe_dispatch.oracle import accurate, reference, relative_error


def findings(device: str = "cpu") -> Iterator[Finding]:
    yield from _gemv(device)
    if has_block():
        yield from _block(device)


def _block(device: str) -> Iterator[Finding]:
    """On the CPU, g++ compiles its CUDA source."""
    from vllm.model_executor.layers.fused_moe.dispatch.block import parts
    from vllm_overlay.suites.moe_dispatch.block_routes import shares

    if device != "cpu" and (reason := why_not_device(current_device())):
        yield Finding(f"fused block: {reason}", "", "", None)
        return
    if device == "cpu" and not shutil.which("g++"):
        yield Finding("fused block: needs g++", "", "", None)
        return
    logits = torch.arange(3.0 * 16, device=device).view(3, 16).remainder(5)
    ours = shares(
        parts.Router(parts.RouterKind(16, 2, parts.Scoring.SOFTMAX)),
        3,
        device,
        logits=logits,
    )
    weights, ids = logits.softmax(1).sort(descending=True, stable=True)
    expected = torch.zeros_like(logits).scatter(1, ids[:, :2], weights[:, :2])
    yield Finding(
        "fused block, tied logits",
        f"experts {expected[0].nonzero().flatten().tolist()}",
        f"experts {ours[0].nonzero().flatten().tolist()}",
        torch.allclose(ours, expected, rtol=2**-8),
    )


def _gemv(device: str) -> Iterator[Finding]:
    if device != "cpu" and not current_device().has_fp8:
        yield Finding("GEMV: needs sm_89 or later", "", "", None)
        return
    weights = make_weights(MoEShape(16, 128, 256, 2), device)
    for what, backend, dtype, clamp in (
        ("GEMV, bf16", "gemv", torch.bfloat16, None),
        ("GEMV, fp16, SwiGLU clamp", "gemv", torch.float16, 1.0),
        ("uncalibrated shape stays on stock", "auto", torch.bfloat16, None),
    ):
        batch = make_batch(weights, 2, dtype=dtype)
        layer = make_layer(weights, backend, dtype, clamp)
        stock = make_layer(weights, "upstream", dtype, clamp)(batch).clone()
        output, expected = layer(batch), reference(weights, batch, clamp)
        stock_error, error = (relative_error(x, expected) for x in (stock, output))
        if backend == "gemv":
            passed = layer.gemv_calls == 1 and accurate(error, stock_error)
        else:
            passed = layer.gemv_calls == 0 and torch.equal(output, stock)
        yield Finding(
            what,
            f"error {stock_error:.4f}",
            f"error {error:.4f}, GEMV calls: {layer.gemv_calls}",
            passed,
        )
