# SPDX-License-Identifier: Apache-2.0
"""The absent card of the tests: small, and of any compute capability."""

from vllm_overlay.harness.absent import device
from vllm_overlay.harness.absent.cards import Card, find_card

Graph = device.Graph


def small(capability, name=None):
    processors = find_card(name).processors if name else 108
    return Card(name or f"Absent sm_{capability}", capability, 24, processors)


def install(capability, name=None):
    """Call this before vLLM is imported."""
    device.install(small(capability, name))
