# SPDX-License-Identifier: Apache-2.0
"""What counts as a change to one of vLLM's modules, and what does not."""

import functools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.overlay.watch import Members, Verdict, Watch, why_altered

EVERYWHERE = torch.nn.modules.module


@pytest.fixture
def norm():
    with set_current_vllm_config(VllmConfig()):
        return RMSNorm(8)


def disguised(original):
    return functools.wraps(original)(lambda *given: original(*given))


@contextmanager
def moved(norm):
    before, norm.weight.data = norm.weight.data, norm.weight.data.clone()
    yield
    norm.weight.data = before


@contextmanager
def derived(norm):
    norm.__class__ = type("Own", (RMSNorm,), {"forward": lambda *_: None})
    yield
    norm.__class__ = RMSNorm


patch = mock.patch.object
FOREIGN = {
    "hook": lambda norm: norm.register_forward_hook(print),
    "pre-hook": lambda norm: norm.register_forward_pre_hook(print),
    "global hook": lambda _: EVERYWHERE.register_module_forward_pre_hook(print),
    "wrapper": lambda norm: patch(norm, "forward", disguised(norm.forward)),
    "vLLM's other method": lambda norm: patch(norm, "forward", norm.forward_native),
    "mock": lambda _: patch(RMSNorm, "forward_native"),
    "class": lambda _: patch(RMSNorm, "forward", disguised(RMSNorm.forward)),
    "every class": lambda _: patch(torch.nn.Module, "__call__", lambda *_: None),
    "partial": lambda norm: patch(
        norm, "_forward_method", functools.partial(disguised)
    ),
    "subclass": derived,
}
SETTINGS = {
    "number": lambda norm: patch(norm, "variance_epsilon", 1.0),
    "new attribute": lambda norm: patch(norm, "sink", [], create=True),
    "memory": moved,
}


@pytest.mark.parametrize("name", FOREIGN | SETTINGS)
def test_a_change_shows_for_as_long_as_it_lasts(norm, name):
    watch = Watch([norm])
    with (FOREIGN | SETTINGS)[name](norm):
        assert not watch.holds()
        assert (why_altered([norm]) is not None) == (name in FOREIGN)
    assert watch.holds() and why_altered([norm]) is None


def test_new_values_in_place_and_another_loader_are_no_change(norm):
    watch = Watch([norm])
    norm.weight.data.fill_(2)
    assert watch.holds()
    norm.load_weights = lambda: None
    norm.forward = norm.forward  # As a trainer takes its wrapper off.
    assert why_altered([norm]) is None


def test_only_named_members_count(norm):
    parts = [Members(norm, ["forward_native"])]
    watch = Watch(parts)
    with norm.register_forward_hook(print), patch(norm, "variance_epsilon", 1.0):
        assert watch.holds() and why_altered(parts) is None
    with patch(norm, "forward_native"):
        assert not watch.holds()
        assert watch.change() == "RMSNorm.forward_native is wrapped or replaced"


def test_a_verdict_is_taken_once_for_each_state(norm):
    why_not = mock.Mock(side_effect=[None, "changed", KeyError("unforeseen")])
    verdict = Verdict(lambda: [norm], why_not)
    assert [verdict.reason(), verdict.reason()] == [None, None]
    norm.variance_epsilon = 1.0
    assert [verdict.reason(), verdict.reason()] == ["changed", "changed"]
    norm.variance_epsilon = 2.0
    assert "KeyError" in verdict.reason()
