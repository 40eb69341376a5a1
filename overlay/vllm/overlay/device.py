# SPDX-License-Identifier: Apache-2.0
"""What predicates and tilings know of a GPU. Nothing else asks the driver."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    # As calibration tables are keyed.
    name: str
    # Such as 90. It is 0 unless the GPU is NVIDIA's.
    capability: int = 0
    sms: int = 1
    # The most shared memory that a block may have.
    shared_bytes: int = 0
    l2_bytes: int = 0
    memory_bytes: int = 0

    @property
    def is_hopper(self) -> bool:
        """Only there is `wgmma`, and only there have the CUDA kernels been verified."""
        return self.capability == 90

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_pdl(self) -> bool:
        """Programmatic dependent launch: a kernel may start while the last one runs."""
        return self.capability >= 90

    @property
    def target(self) -> str:
        """Its name for NVRTC."""
        return f"sm_{self.capability}{'a' * self.is_hopper}"


_current: Device | None = None


def current_device() -> Device:
    """That of this worker, which has one for its whole life."""
    global _current
    _current = _current or _ask_the_driver()
    return _current


def _ask_the_driver() -> Device:
    import torch

    from vllm.platforms import current_platform

    if not current_platform.is_cuda():
        return Device(current_platform.device_name)
    facts = torch.cuda.get_device_properties()
    return Device(
        facts.name,
        current_platform.get_device_capability().to_int(),
        facts.multi_processor_count,
        facts.shared_memory_per_block_optin,
        facts.L2_cache_size,
        facts.total_memory,
    )
