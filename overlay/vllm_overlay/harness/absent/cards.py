# SPDX-License-Identifier: Apache-2.0
"""What vLLM can ask of the GPUs that `explain` knows."""

import re
from dataclasses import dataclass

from vllm_overlay.core.errors import OverlayError

# The most shared memory that a block may have, by compute capability.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}


@dataclass(frozen=True)
class Card:
    # As the driver gives it, and as calibration tables are keyed.
    name: str
    capability: int
    memory_gib: int
    processors: int
    amd_architecture: str | None = None

    @property
    def shared_kib(self) -> int:
        if self.amd_architecture:
            return 160 if self.amd_architecture == "gfx950" else 64
        return SHARED_KIB.get(self.capability, 99)


CARDS = {
    "A100": Card("NVIDIA A100-SXM4-80GB", 80, 79, 108),
    "A10": Card("NVIDIA A10", 86, 22, 72),
    "L4": Card("NVIDIA L4", 89, 22, 58),
    "L40S": Card("NVIDIA L40S", 89, 44, 142),
    "RTX-4090": Card("NVIDIA GeForce RTX 4090", 89, 23, 128),
    "H100": Card("NVIDIA H100 80GB HBM3", 90, 79, 132),
    "H100-PCIe": Card("NVIDIA H100 PCIe", 90, 79, 114),
    "H100-NVL": Card("NVIDIA H100 NVL", 90, 93, 132),
    "H200": Card("NVIDIA H200", 90, 139, 132),
    "H200-NVL": Card("NVIDIA H200 NVL", 90, 139, 132),
    "H20": Card("NVIDIA H20", 90, 95, 78),
    "H800": Card("NVIDIA H800", 90, 79, 132),
    "B200": Card("NVIDIA B200", 100, 178, 148),
    "GB200": Card("NVIDIA GB200", 100, 184, 152),
    "B300": Card("NVIDIA B300 SXM6 AC", 103, 267, 148),
    "GB300": Card("NVIDIA GB300", 103, 276, 152),
    "GB10": Card("NVIDIA GB10", 121, 119, 48),
    "RTX-5090": Card("NVIDIA GeForce RTX 5090", 120, 31, 170),
    "RTX-PRO-6000": Card("NVIDIA RTX PRO 6000 Blackwell Server Edition", 120, 94, 188),
    "MI300X": Card("AMD Instinct MI300X", 94, 192, 304, "gfx942"),
    "MI325X": Card("AMD Instinct MI325X", 94, 256, 304, "gfx942"),
    "MI355X": Card("AMD Instinct MI355X", 95, 288, 256, "gfx950"),
}


def find_card(text: str) -> Card:
    """By its short name or the driver's, however that is cased or spaced."""
    for short, card in CARDS.items():
        if _plain(text) in (_plain(short), _plain(card.name)):
            return card
    raise OverlayError(
        f"the GPU {text!r} is unknown. Give --gpu the nearest of {', '.join(CARDS)}."
    )


def local_card() -> Card | None:
    import torch

    if not torch.cuda.is_available():
        return None
    own = torch.cuda.get_device_properties()
    architecture = own.gcnArchName.partition(":")[0] if torch.version.hip else None
    capability, memory = 10 * own.major + own.minor, own.total_memory >> 30
    return Card(own.name, capability, memory, own.multi_processor_count, architecture)


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|amd|instinct|[\W_]", "", name.lower())
