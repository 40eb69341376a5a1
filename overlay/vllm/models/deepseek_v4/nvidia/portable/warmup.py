# SPDX-License-Identifier: Apache-2.0
"""Tell vLLM's JIT warm-up what the portable layers launch, and what they do not."""

from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.overlay.warmup import WarmUp

# The modules of stock's kernels that this path replaces. They do not build for sm_80.
_REPLACED = ("_cutedsl", "fused_compress_quant_cache", "fused_inv_rope_fp8_quant")


warm_up = WarmUp()


def register_portable(collected: JitWarmupRegistry) -> None:
    """Pass on what stock's constructors registered, but for the replaced kernels."""
    for kernel, registrations in collected._registrations.items():
        if not type(kernel).__module__.endswith(_REPLACED):
            for arguments, options in registrations:
                kernel.register_warmup(*arguments, **options)
