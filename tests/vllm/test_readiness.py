# SPDX-License-Identifier: Apache-2.0
"""How ranks' decisions add up. `test_default_choices.py` starts engines with them."""

import pytest

from vllm.overlay import readiness

ON, OFF = {"GEMV.": True}, {"Stock, because of LoRA.": False}


@pytest.mark.parametrize(
    ("ranks", "active", "last"),
    [
        ([ON, ON], True, "GEMV."),
        ([ON | OFF], True, "Stock, because of LoRA."),
        ([{}, ON], True, "GEMV."),
        ([OFF, OFF], False, "Stock, because of LoRA."),
        ([ON, OFF, {}], False, "It is off on rank 1."),
        ([{}, {}], False, "has a use for it."),
    ],
)
def test_a_required_path_must_run_on_every_rank_that_has_a_use_for_it(
    monkeypatch, ranks, active, last
):
    (state,) = states = readiness.combine([{"path": each} for each in ranks])
    assert (state.active, str(state).endswith(last)) == (active, True)
    readiness.require(states)
    monkeypatch.setenv("VLLM_OVERLAY_REQUIRE", " path, ")
    if active:
        readiness.require(states)
    else:
        with pytest.raises(RuntimeError, match=last):
            readiness.require(states)


def test_a_patched_checkout_refuses_an_unknown_name(monkeypatch):
    monkeypatch.setattr(readiness, "read_manifest", dict)
    monkeypatch.setenv("VLLM_OVERLAY_REQUIRE", "typo")
    with pytest.raises(ValueError, match="names typo"):
        readiness.require(readiness.combine([{"path": ON}]))
