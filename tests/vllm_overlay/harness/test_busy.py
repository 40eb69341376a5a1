# SPDX-License-Identifier: Apache-2.0
import random
import time

import pytest
import torch

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.busy import covered, time_busy


def test_each_moment_counts_once():
    generator = random.Random(0)
    for count in range(40):
        starts = generator.choices(range(200), k=count)
        spans = [(start, start + generator.randrange(20)) for start in starts]
        assert covered(spans) == len({n for span in spans for n in range(*span)})


@pytest.mark.gpu
def test_the_hosts_pauses_are_left_out():
    def call():
        torch.cuda._sleep(10_000_000)
        time.sleep(1)
        torch.cuda._sleep(10_000_000)

    # Twenty million cycles take about 10 ms.
    assert 5_000 < time_busy(call) < 500_000


@pytest.mark.gpu
def test_a_profile_without_kernels_is_an_error():
    with pytest.raises(OverlayError, match="no GPU kernel"):
        time_busy(lambda: None)
