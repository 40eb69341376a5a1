# SPDX-License-Identifier: Apache-2.0
"""How ranks' decisions add up. `test_default_choices.py` starts engines with them."""

from types import SimpleNamespace

import pytest

from vllm.overlay import readiness
from vllm.overlay.fast_path import Decision, FastPath

ON = [Decision("Path", True, "GEMV")]
OFF = [Decision("Path", False, "stock", reason="of LoRA", advice="Leave it out.")]


@pytest.mark.parametrize(
    ("ranks", "active", "last"),
    [
        ([ON, ON], True, "GEMV"),
        ([OFF + ON], True, "GEMV"),
        ([[], ON], True, "GEMV"),
        ([OFF, OFF], False, "of LoRA"),
        ([ON, OFF, []], False, "off on rank 1"),
        ([[], []], False, "has a use for it"),
    ],
)
def test_a_required_path_must_run_on_every_rank_that_has_a_use_for_it(
    monkeypatch, ranks, active, last
):
    (state,) = states = readiness.combine([{"path": each} for each in ranks])
    assert (state.active, last in state.row()) == (active, True)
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


class Engine:
    """Its one worker takes a fast path in steps of these many tokens."""

    def __init__(self, path, served, replicas=1):
        self.path, self.served, self.steps = path, served, []
        self.model_runner = self
        self.vllm_config = SimpleNamespace(
            parallel_config=SimpleNamespace(data_parallel_size=replicas),
            scheduler_config=SimpleNamespace(max_num_batched_tokens=16),
            model_config=SimpleNamespace(enforce_eager=True),
        )

    def collective_rpc(self, method, args=()):
        return [method(self, *args)]

    def _dummy_run(self, tokens, skip_eplb):
        self.steps.append(tokens)
        self.path.calls["fast"] += tokens in self.served


@pytest.mark.parametrize(
    ("before", "served", "replicas", "active", "steps"),
    [
        pytest.param(1, (), 1, True, [], id="a graph holds it"),
        pytest.param(0, (4, 8), 1, True, [1, 2, 4], id="an eager step takes it"),
        pytest.param(0, (32,), 1, False, [1, 2, 4, 8, 16], id="no step takes it"),
        pytest.param(0, (), 2, True, [], id="it cannot step alone"),
    ],
)
def test_a_path_is_on_only_if_it_serves_a_call(
    monkeypatch, before, served, replicas, active, steps
):
    path = FastPath("path", "Path")
    path.report("up to 8 tokens", route="fast")
    path.calls["fast"] = before
    monkeypatch.setattr(readiness, "fast_paths", lambda: [path])
    monkeypatch.setattr(readiness, "active_by_rank", {})
    engine = Engine(path, served, replicas)
    readiness.report_readiness(engine)
    assert (readiness.active_by_rank, engine.steps) == ({"path": [active]}, steps)


def test_the_summary_has_one_row_for_each_path():
    many = [Decision("Linear", True, "M=1", f"N={n}") for n in range(9)]
    states = readiness.combine([{"linear-gemv": OFF + many, "step-graphs": OFF}])
    assert [each.row() for each in states] == [
        "  linear-gemv       on   M=1 (and 8 more)",
        "  step-graphs       off  of LoRA",
    ]
    assert states[1].details().endswith("because of LoRA. Leave it out.")
