# SPDX-License-Identifier: Apache-2.0
"""Telling a timing that may be saved from one that other work has disturbed."""

import subprocess
import sys

import pytest

from vllm.overlay import timing

STEADY, UNEVEN = [[10.0, 10.2, 40.0], [5.0, 5.9, 5.9]], [[10.0, 30.0, 40.0], [5.0] * 3]
BUSY = """
import torch
x = torch.randn(8192, 8192, device="cuda")
print(float((x @ x).sum()), flush=True)
while True:
    [x @ x for _ in range(20)][-1].sum().item()
"""


@pytest.mark.parametrize(
    ("tries", "is_disturbed"),
    [([STEADY], False), ([UNEVEN, UNEVEN, STEADY], False), ([UNEVEN] * 3, True)],
)
def test_a_disturbance_that_passes_only_costs_time(monkeypatch, tries, is_disturbed):
    monkeypatch.setattr(timing, "gpu_is_shared", lambda: False)
    stopwatch, left = timing.Stopwatch(), iter(tries)
    assert stopwatch.fastest(left.__next__) == [10, 5]
    assert (stopwatch.is_disturbed, list(left)) == (is_disturbed, [])


@pytest.mark.gpu
def test_it_notices_another_process_on_the_gpu():
    """This needs a GPU that is otherwise idle."""
    assert not any(timing.gpu_is_shared() for _ in range(20))
    with subprocess.Popen(
        [sys.executable, "-c", BUSY], stdout=subprocess.PIPE
    ) as other:
        try:
            assert other.stdout.readline()
            assert all(timing.gpu_is_shared() for _ in range(20))
        finally:
            other.kill()
