# SPDX-License-Identifier: Apache-2.0
"""`compare` with real engines on the absent card, against Transformers."""

import json
import os
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.integration.step_graphs import models
from tests.integration.step_graphs.test_exact import CASES
from tests.marks import needs_patch
from tests.targets import absent_card_environment
from vllm_overlay.commands import cli
from vllm_overlay.suites.serving import compare

TEXT = "A text of twenty-four B."


def perplexity(model, sizes):
    tokens = AutoTokenizer.from_pretrained(model)(TEXT, return_tensors="pt").input_ids
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    losses = [
        network(piece, labels=piece).loss * (piece.shape[1] - 1)
        for piece in tokens.split(sizes, 1)
    ]
    return (sum(losses) / (sum(sizes) - len(sizes))).exp().item()


@pytest.mark.full
@needs_patch("step-graphs")
def test_both_phases_and_their_controls_have_the_models_perplexity(
    tmp_path, monkeypatch
):
    models.llama(model := tmp_path / "model")
    (text := tmp_path / "text").write_text(TEXT)
    settings = {n: v for n, v in CASES["cpu"].options.items() if n != "max_model_len"}
    settings["kv_cache_memory_bytes"] = 4 << 20
    options = [f"--{name}={json.dumps(value)}" for name, value in settings.items()]
    monkeypatch.setattr(compare, "require_gpu", lambda: "GPU")
    monkeypatch.setattr(
        compare.Engine, "probe", "tests.integration.absent_card.compare:probe"
    )
    environment = absent_card_environment(GLOO_SOCKET_IFNAME="lo")
    spy = patch.object(
        compare.Engine, "send", autospec=True, side_effect=compare.Engine.send
    )
    with patch.dict(os.environ, environment, clear=True), spy as sent:
        command = ["compare", str(model), f"--text={text}", f"--json={tmp_path}/result"]
        assert cli.main([*command, "--", *options]) == 0

    calls = [each.args for each in sent.call_args_list if each.args[1] == "prefill"]
    assert [(engine.log.stem, batch) for engine, *_, batch in calls] == [
        ("stock", 1),
        ("stock", 16),
        ("overlay", 1),
    ]
    result = json.loads((tmp_path / "result").read_text())
    assert result["passed"] and "step-graphs" in result["fast_paths"]
    for phase, sizes in ((result, [8, 8, 8]), (result["prefill"], [5, 12, 5, 2])):
        assert phase["tokens"] == len(TEXT) - len(sizes)
        found = [
            phase["stock_perplexity"],
            phase["overlay_perplexity"],
            phase["control"]["perplexity"],
        ]
        assert found == pytest.approx([perplexity(model, sizes)] * 3, rel=0.03)
