# SPDX-License-Identifier: Apache-2.0
"""On trained weights, as many drafts are accepted as on stock."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.integration import trained
from tests.integration.step_graphs.cases import Case, play
from tests.marks import needs_patch

pytestmark = [pytest.mark.gpu, pytest.mark.full, needs_patch("draft-head")]
# Rounding sends some texts another way. With this many, that averages out.
PROMPTS = 512


def link(directory, model, drafter=None):
    directory.mkdir()
    for path in trained.files_of(model):
        (directory / path.name).symlink_to(path)
    if drafter:
        link(directory / "drafter", drafter)


def case(write, speculation, **more):
    options = {
        "speculative_config": speculation | {"num_speculative_tokens": 3},
        "compilation_config": {},
        "max_num_seqs": 8,
        "max_model_len": 256,
        "disable_log_stats": False,
    }
    return Case(write, options | more, setup={"steps": PROMPTS})


CASES = {
    "draft model": case(
        partial(link, model=trained.SMOLLM2_360M, drafter=trained.SMOLLM2_135M),
        {"method": "draft_model", "model": "drafter"},
    ),
    "n-grams": case(
        partial(link, model=trained.GRANITE),
        {"method": "ngram", "prompt_lookup_max": 4, "prompt_lookup_min": 2},
        moe_backend="triton",
    ),
}
ROUTES = {
    "draft model": {"draft-head": "shortlist"},
    "n-grams": {"moe-dispatch": "block"},
}
EVERYWHERE = {"decode-attention": "tiled", "step-graphs": "sampling"}
ARMS = {
    "stock": {"VLLM_OVERLAY_DISABLE": "all"},
    "overlay": {"VLLM_OVERLAY_MOE_BACKEND": "block"},
}


@pytest.mark.parametrize("name", CASES)
def test_the_rate_is_within_a_point_of_stocks(tmp_path, name):
    def run(arm):
        (work := tmp_path / arm).mkdir()
        return play(work, CASES[name], script="acceptance", **ARMS[arm])[0]

    with ThreadPoolExecutor() as pool:
        stock, ours = pool.map(run, ARMS)
    rates = [each["accepted"] / each["drafted"] for each in (stock, ours)]
    pairs = zip(stock["tokens"], ours["tokens"], strict=True)
    same = sum(theirs[:8] == own[:8] for theirs, own in pairs) / PROMPTS
    print(f"{name}: {rates} of {stock['drafted']} drafts, {same=}, {ours['calls']}")
    for path, route in (ROUTES[name] | EVERYWHERE).items():
        assert ours["calls"][path].get(route), path
    assert "calls" not in stock
    assert min(rates) > 0.1
    assert abs(rates[0] - rates[1]) < 0.01
    assert same > 0.8
