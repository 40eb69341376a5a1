# SPDX-License-Identifier: Apache-2.0
"""A kernel with its compile-time options, which a call and the warm-up both use."""

from typing import Any, NamedTuple

from vllm.overlay.device import current_device


class Launch(NamedTuple):
    kernel: Any
    options: dict[str, Any]

    def __call__(self, grid: tuple[int, ...], *arguments: Any) -> None:
        self.kernel[grid](*arguments, **self.options)

    def compile(self, *arguments: Any) -> None:
        """Triton takes a dtype in place of an aligned tensor."""
        self.kernel.warmup(*arguments, grid=(1,), **self.options)


def dependent_launch() -> dict[str, bool]:
    """Options that let a kernel start while the one before it still runs."""
    supported = current_device().has_pdl
    return {"USE_PDL": supported, "launch_pdl": supported}
