# SPDX-License-Identifier: Apache-2.0
"""Who gets the verdict on the GPU, and how `check` reports it."""

import subprocess
from unittest import mock

import pytest

from vllm_overlay.suites.dsv4_portable import check, verdict


@pytest.mark.parametrize(
    ("capability", "setting", "needed"),
    [
        ((8, 0), "", True),
        ((8, 9), "auto", True),
        ((8, 6), "0", False),
        ((7, 5), "", False),
        ((9, 0), "", False),
        ((9, 0), " 1 ", True),
    ],
)
def test_it_is_given_where_the_path_would_serve(
    monkeypatch, capability, setting, needed
):
    monkeypatch.setenv("VLLM_OVERLAY_DSV4_PORTABLE", setting)
    monkeypatch.setattr(verdict, "gpu_name", lambda: "a GPU")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: capability)
    assert verdict.is_needed() is needed


@pytest.mark.parametrize(
    ("status", "output", "passed"),
    [
        (0, "", None),
        (0, "0.07\n", True),
        (0, "0.3\n", False),
        (0, "nan", False),
        (1, "", False),
    ],
)
def test_only_a_small_distance_is_a_pass(status, output, passed):
    done = subprocess.CompletedProcess([], status, output)
    with mock.patch("subprocess.run", return_value=done):
        assert check.on_the_gpu().passed is passed
