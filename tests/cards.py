# SPDX-License-Identifier: Apache-2.0
"""Have the fast paths see another GPU than this machine's, and a made-up clock."""

from dataclasses import replace
from unittest import mock

from vllm.overlay import device, timing, tuner
from vllm_overlay.harness.cpu_cuda import h200


def card(capability=90, name="NVIDIA H200", **facts):
    """A context in which `current_device` gives this."""
    other = replace(h200(), capability=capability, name=name, **facts)
    return mock.patch.object(device, "_current", other)


def set_clock(monkeypatch, sample, is_shared=False):
    """`sample` takes the arms, and gives each one's rounds."""
    monkeypatch.setattr(timing, "sample", lambda arms, *_: sample(arms))
    monkeypatch.setattr(timing, "gpu_is_shared", lambda: is_shared)


def beside_a_rank(monkeypatch, theirs):
    """`theirs` makes the other rank's results from this one's."""

    def gather(own):
        return [own, (theirs(own[0]), False)]

    monkeypatch.setattr(tuner, "of_all_ranks", gather)
