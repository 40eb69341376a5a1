# SPDX-License-Identifier: Apache-2.0
"""What `bench serve` sends as whole requests, and what it refuses before a start."""

import statistics

import pytest

from vllm_overlay.commands import cli
from vllm_overlay.harness.engine_options import parse
from vllm_overlay.suites.serving import whole_requests
from vllm_overlay.suites.serving.arms import Setup
from vllm_overlay.suites.serving.choices import TUNED
from vllm_overlay.suites.serving.workloads import WORKLOADS, Dataset, Request, choose

LINES = '{"prompt": "café\u2028", "output_tokens": 5}\n\n {"prompt": [1, 2]} \n'


def test_chat_varies_its_lengths_by_half():
    requests = WORKLOADS["chat"].requests(1000, 50)
    inputs, outputs = zip(
        *((len(r.prompt), r.output_tokens) for r in requests), strict=True
    )
    for lengths, mean in ((inputs, 1500), (outputs, 300)):
        assert statistics.mean(lengths) == pytest.approx(mean, rel=0.03)
        assert 0.5 <= min(lengths) / mean < 0.52 and 1.48 < max(lengths) / mean <= 1.5
    assert requests[:8] == WORKLOADS["chat"].requests(8, 50)


def test_an_agents_requests_share_only_their_prefix():
    requests = WORKLOADS["agent"].requests(8, 1000)
    assert {(len(each.prompt), each.output_tokens) for each in requests} == {
        (8300, 150)
    }
    assert all(
        each.prompt[:8000] == WORKLOADS["agent"].prefix(1000) for each in requests
    )
    assert len({tuple(each.prompt[8000:8004]) for each in requests}) == 8


def test_a_server_is_started_as_deployed_and_holds_the_longest_request(tmp_path):
    chosen = choose(None, None, None, None, None)
    setup = whole_requests._sized(Setup("qwen3-30b", [], 16, tmp_path), chosen)
    assert setup._limits() == ["--max-model-len=8450", "--max-num-seqs=256"]
    long = whole_requests._sized(setup, choose(None, None, 30_000, 1, None))
    # 48 layers of keys and values, in four heads of 128.
    assert long._cache_bytes() > 16 * 30_001 * 48 * 2 * 4 * 128 * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_dataset_is_read_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "mine.jsonl").write_text(LINES, encoding, newline=newline)
    expected = [Request("café\u2028", 5), Request([1, 2], 300)]
    assert Dataset.read(path, None).requests(8, 0) == expected
    assert [each.output_tokens for each in Dataset.read(path, 7).lines] == [7, 7]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"Hello", "Expecting value"),
        (b"[1]", "not an object"),
        (b'{"text": "a"}', "no `prompt`"),
        (b'{"prompt": ""}', "no `prompt`"),
        (b'{"prompt": ["a"]}', "no `prompt`"),
        (b'{"messages": "a"}', "not a list of objects"),
        (b'{"messages": [{}]}', "both prompts and messages"),
        (b'{"prompt": "a", "output_tokens": "5"}', "not a whole number"),
        (b'{"prompt": "caf\xe9"}', "Write UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, capsys, line, message):
    (path := tmp_path / "mine.jsonl").write_bytes(LINES.encode() + line)
    assert cli.main(["bench", "serve", "MODEL", "--dataset", str(path)]) == 1
    error = capsys.readouterr().err
    assert f"{path}, line 4: " in error and message in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--batch 1 --users 1", "Use --users instead"),
        ("--batch 1 --cached-tokens 9", "Use --users instead"),
        ("--batch 1 --output-tokens 1", "Ask for two or more"),
        ("--users 1 --rate 2", "both set the load"),
        ("--workload chat --input-tokens 5", "Give one of them"),
        ("--workload chta", "no workload 'chta'. Use chat or agent"),
        ("--dataset mine.jsonl", "has no tokenizer"),
        ("--users 4 --requests 3", "cannot keep 4 users busy"),
        ("--top-p 2", "top_p must be in"),
        ("--tuned='", "--tuned: No closing quotation"),
    ],
)
def test_bad_options_start_no_server(monkeypatch, capsys, options, message):
    monkeypatch.setattr(whole_requests, "require_gpu", lambda: "GPU")
    assert cli.main(["bench", "serve", "qwen3-30b", *options.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("own", ["-cc.mode=0", "--compilation_config={}", "--config"])
def test_tuned_stock_never_loses_a_compilation_option_of_the_users(own):
    assert whole_requests._tuning(None, ["--seed=1"]) == [TUNED]
    assert whole_requests._tuning(None, [own]) == []
    assert whole_requests._tuning("-O3 --a '{b c}'", [own]) == ["-O3", "--a", "{b c}"]


def test_top_p_alone_is_not_made_greedy():
    settings = {"temperature": None, "top_p": 0.9}
    assert whole_requests._sampling(settings) == {"temperature": 1, "top_p": 0.9}


def test_vllm_takes_tuned_stocks_option():
    assert (
        parse([TUNED]).compilation_config.max_prefill_cudagraph_capture_tokens == 8192
    )
