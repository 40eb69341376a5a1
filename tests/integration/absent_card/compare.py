# SPDX-License-Identifier: Apache-2.0
"""The probe of `compare` on the absent card, with short requests."""

from tests.integration.absent_card import recording


def probe(model, options):
    recording.install()
    from vllm_overlay.suites.serving import compare_probe

    compare_probe._DECODED, compare_probe._PREFILLED = (8,), (5, 12)
    return compare_probe.Probe(model, options)
