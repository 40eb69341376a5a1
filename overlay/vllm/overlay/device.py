# SPDX-License-Identifier: Apache-2.0
"""What predicates and tilings know of a GPU. Nothing else asks the driver."""

from dataclasses import dataclass

from vllm.overlay import reasons
from vllm.overlay.reasons import Checks, predicate
from vllm.overlay.variables import choice

# Ampere, Ada and Blackwell. The kernels compile for them, and have never run there.
OTHER_CAPABILITIES = (80, 86, 89, 100, 103, 120, 121)
OTHER_GPUS = choice(
    "VLLM_OVERLAY_OTHER_GPUS",
    ("0", "1"),
    affects_compile_cache=True,
    ranks_must_agree=True,
)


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
    # For a newer GPU that stands in for this one.
    builds_ptx: bool = False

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
        if self.builds_ptx:
            return f"compute_{self.capability}"
        return f"sm_{self.capability}{'a' * self.is_hopper}"


@predicate
def why_not_device(device: Device) -> Checks:
    if not device.is_hopper:
        yield (
            device.capability not in OTHER_CAPABILITIES,
            "it needs an NVIDIA GPU from Ampere to Blackwell",
            reasons.USE_HOPPER,
        )
        yield (
            OTHER_GPUS.read() == "0",
            "the overlay has never run on this kind of GPU",
            f"Set {OTHER_GPUS.name}=1.",
        )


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
