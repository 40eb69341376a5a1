# SPDX-License-Identifier: Apache-2.0
import json
import math

import pytest
import torch

from tests.marks import needs_block
from vllm_overlay.commands import cli
from vllm_overlay.harness.random_model import write_model
from vllm_overlay.suites.serving import compare
from vllm_overlay.suites.serving.comparison import Comparison, Difference, Phase

RAN = {"moe-dispatch": {"block": 2}}


def steps(logits, tokens, listed):
    rows = logits.double().log_softmax(1)
    return [
        (token, {n: row[n].item() for n in (token, *row.topk(listed).indices.tolist())})
        for token, row in zip(tokens, rows, strict=True)
    ]


@pytest.mark.parametrize(("listed", "error"), [(200, 1e-6), (128, 0.02)])
def test_the_figures_are_torchs(listed, error):
    random = torch.Generator().manual_seed(0)
    stock = 3 * torch.randn(50, 200, generator=random)
    ours = stock + 0.3 * torch.randn(50, 200, generator=random)
    tokens = torch.randint(200, (50,), generator=random)
    result = Phase.of(
        *(steps(x, tokens.tolist(), listed) for x in (stock, ours, stock))
    )
    assert result.control == Difference(result.stock_perplexity, 0, 1)
    loss = torch.nn.functional.cross_entropy
    assert result.stock_perplexity == pytest.approx(
        loss(stock, tokens).exp().item(), rel=1e-4
    )
    assert result.overlay.perplexity == pytest.approx(
        loss(ours, tokens).exp().item(), rel=1e-4
    )
    p, q = (x.double().log_softmax(1) for x in (stock, ours))
    assert result.overlay.kl_divergence == pytest.approx(
        (p.exp() * (p - q)).sum(1).mean().item(), rel=error
    )
    agree = (stock.argmax(1) == ours.argmax(1)).float().mean().item()
    assert result.overlay.top1_agreement == pytest.approx(agree) and agree < 1


DIFFERS = "Fail: perplexity differs by more than 0.5% in {}."


@pytest.mark.parametrize("phase", ["decoding", "prefill"])
@pytest.mark.parametrize(
    ("perplexity", "control", "paths", "last_line"),
    [
        (10.04, 10.0, RAN, "Pass."),
        (10.04, 10.06, RAN, "Pass."),
        (10.06, 10.04, RAN, DIFFERS),
        (9.94, 10.0, RAN, DIFFERS),
        (math.nan, 10.0, RAN, DIFFERS),
        (
            10.06,
            9.94,
            RAN,
            f"{DIFFERS} So does the control's: run again with more --tokens.",
        ),
        (10.0, 10.0, {}, "Fail: no fast path ran, so this shows nothing."),
    ],
)
def test_the_verdict(phase, perplexity, control, paths, last_line):
    same, ours, noise = (Difference(each, 0, 1) for each in (10, perplexity, control))
    phases = [Phase(9, 10, same, same)] * 2
    phases[phase == "prefill"] = Phase(9, 10, ours, noise)
    assert str(Comparison(*phases, paths)).splitlines()[-1] == last_line.format(phase)


def test_a_text_in_another_encoding_is_refused_and_a_long_one_is_cut(tmp_path, capsys):
    file = tmp_path / "text"
    file.write_text("café", "cp1252")
    assert cli.main(["compare", "MODEL", "--text", str(file)]) == 1
    assert f"{file} is not UTF-8" in capsys.readouterr().err
    for encoding in ("utf-8", "utf-16"):
        file.write_text("€" * 6_000_000, encoding)
        assert set(compare._read(file)) == {"€"}


def test_an_empty_text_is_refused_at_once(tmp_path, capsys):
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf \r\n")
    assert cli.main(
        ["compare", "MODEL", "--text", str(tmp_path / "text"), "--", "-tp=2"]
    )
    assert "has no text" in capsys.readouterr().err


@pytest.mark.gpu
@needs_block
def test_a_small_model_passes_with_the_block(tmp_path, monkeypatch):
    write_model(tmp_path / "model", shared=256)
    monkeypatch.setenv("VLLM_OVERLAY_MOE_BACKEND", "block")
    options = ["--kv-cache-memory-bytes=64M", "--gpu-memory-utilization=0.02"]
    options += [
        "--enforce-eager",
        '--kernel-config={"enable_flashinfer_autotune":false}',
    ]
    arguments = [tmp_path / "model", "--batch=8", "--json", tmp_path / "result.json"]
    assert cli.main(["compare", *map(str, arguments), "--", *options]) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["fast_paths"]["moe-dispatch"]["block"] >= 2 * 2 * 255
    assert 0 < result["kl_divergence"] < 0.01
