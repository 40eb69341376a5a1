# SPDX-License-Identifier: Apache-2.0
"""`check` asks of another GPU only what that one can do."""

import pytest

from tests.cards import card
from tests.marks import needs_block
from vllm.overlay.device import current_device
from vllm_overlay.commands import discovery
from vllm_overlay.harness import cpu_cuda

pytestmark = needs_block


def test_the_moe_rows_say_why_they_are_skipped():
    with card(86):
        gemv, block = discovery.module_of("moe-dispatch", "check").findings("cuda")
    assert gemv.passed is block.passed is None
    assert "sm_89" in gemv.what and "never run on this kind" in block.what


@pytest.mark.parametrize("patch", ["decode-attention", "linear-gemv", "draft-head"])
def test_the_rows_pass_with_the_tilings_of_an_rtx_3090(monkeypatch, patch):
    monkeypatch.setattr(cpu_cuda, "h200", current_device)
    with card(86, sms=82, shared_bytes=99 << 10):
        found = list(discovery.module_of(patch, "check").findings())
    assert found and all(each.passed for each in found)
