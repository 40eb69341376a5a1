# SPDX-License-Identifier: Apache-2.0
"""`tests/integration/test_default_choices.py` compares the answers with an engine's."""

import json
import re

import pytest

from tests.marks import full, is_offered, needs_block, needs_patch
from tests.sandbox import PATCHES, ROOT
from vllm.overlay.fast_path import FastPath
from vllm.overlay.reasons import setting
from vllm_overlay.commands import cli, explain, report, survey
from vllm_overlay.harness import gains, models
from vllm_overlay.harness.absent.cards import CARDS, find_card
from vllm_overlay.harness.outlook import from_decisions
from vllm_overlay.harness.results import select
from vllm_overlay.suites.popular.models import MODELS

H100, H200 = CARDS["H100"].name, CARDS["H200"].name


def explained(capsys, *words):
    assert cli.main(["explain", "--json", *map(str, words)]) == 0
    found = json.loads(capsys.readouterr().out)
    return found, {each["name"]: each for each in found["patches"]}


def refusal(capsys, *words):
    assert cli.main(["explain", *map(str, words)]) == 1
    output = capsys.readouterr()
    assert output.out == "" and "Traceback" not in output.err
    return output.err


@needs_block
def test_it_gives_a_ranks_layers_and_each_patchs_outlook(tmp_path, capsys, monkeypatch):
    layers = {"num_hidden_layers": 2, "moe_intermediate_size": 1536}
    config = models.full_config(models.DIMENSIONS["qwen3-30b"] | layers)
    config["auto_map"] = {"AutoConfig": "absent.Config"}
    file = tmp_path / "config.json"
    file.write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    table = tmp_path / "dispatch2-NVIDIA_H100_80GB_HBM3.json"
    table.write_text("{")
    monkeypatch.setenv("VLLM_OVERLAY_MOE_TABLES", str(tmp_path))
    command = f"vllm serve {file} -tp 2 --enforce-eager --port 1 --trust-remote-code"
    command += " --reasoning-parser qwen3"
    found, patches = explained(capsys, "--gpu", "h100", command)
    shape = {"experts": 128, "intermediate": 768, "hidden": 2048, "top_k": 8}
    assert [(k["format"], k["shape"], k["layers"]) for k in found["moe"]] == [
        ("fp8-block", shape, 2)
    ]
    assert list(patches) == [patch.name for patch in PATCHES]
    assert all(each["reason"] for each in patches.values())
    active = {name for name, each in patches.items() if each["active"]}
    newer = set(filter(is_offered, ("linear-gemv", "decode-attention")))
    assert active == {"overlay-hooks", "moe-dispatch", "readiness", "metrics"} | newer
    assert "--enforce-eager" in patches["step-graphs"]["changes"][0]
    assert patches["step-graphs"]["gain"] is found["served_gain"] is None
    assert f"calibration table {table}, because" in patches["moe-dispatch"]["reason"]
    text = "\n".join(explain.describe(found))
    assert re.search(r"measured: [\d.]+x a one-token .* \(qwen3-30b, NVIDIA H", text)
    assert "step-graphs: off\n  Step graphs: none, because no decode" in text


@needs_block
@pytest.mark.parametrize(
    ("command", "patch", "expected"),
    [
        full("qwen3-30b -tp 2 -- -ep", "moe-dispatch", True),
        full("qwen3-30b -- --enable-sleep-mode", "step-graphs", True),
        full("qwen3.5-35b", "prefill-graphs", True),
        full("v4-flash -tp 4", "prefill-graphs", True),
        full("qwen3-30b --gpu L40S", "moe-dispatch", "calibrate"),
        full("v2-lite --gpu B300", "step-graphs", "OTHER_GPUS"),
        full("qwen3-30b --gpu GB10", "step-graphs", "OTHER_GPUS"),
        full("v4-flash --gpu A100 -tp 4", "dsv4-portable", True),
        full("v4-flash --gpu MI355X -tp 4", "rocm-dense-decode", True),
        full("v4-flash --gpu MI300X -tp 4", "rocm-dense-decode", "fewer"),
    ],
)
def test_the_card_and_the_options_decide(capsys, command, patch, expected):
    outlook = explained(capsys, *command.split())[1][patch]
    assert outlook["active"] == (expected is True)
    assert outlook["active"] or expected in " ".join(outlook["changes"])


def follow(advice, words, monkeypatch):
    """Each of `words` is one option."""
    if found := re.match(r"Pass (\S+) (\S+)\.", advice):
        return [*words, "=".join(found.groups())]
    if found := re.match(r"Use tensor parallelism, not (\w+)", advice):
        return [word.replace(found[1], "tensor") for word in words]
    if found := re.match(r"Set (\w+)=(\w+)\.", advice):
        monkeypatch.setenv(*found.groups())
    named = re.findall(r"--[\w-]+", advice)
    return [word for word in words if word.partition("=")[0] not in named]


@needs_patch("decode-attention")
@pytest.mark.full
@pytest.mark.parametrize(
    ("option", "patches"),
    [
        ("--enable-lora", ("moe-dispatch", "linear-gemv", "step-graphs")),
        ("--enforce-eager", ("step-graphs", "prefill-graphs")),
        ("--data-parallel-size=2", ("prefill-graphs",)),
        ("--pipeline-parallel-size=2", ("step-graphs", "prefill-graphs")),
        ("--attention-backend=FLASHINFER", ("step-graphs", "decode-attention")),
        ("--attention-backend=TRITON_ATTN", ("decode-attention",)),
        ("--kv-cache-dtype=fp8_e5m2", ("step-graphs", "decode-attention")),
        ("--gpu=A100", ("moe-dispatch", "step-graphs")),
    ],
)
def test_advice_works_when_it_is_followed(
    tmp_path, capsys, monkeypatch, option, patches
):
    own = models.DIMENSIONS["qwen3-30b-int4"] | {"num_hidden_layers": 2}
    models.write_config(tmp_path, own)
    before = explained(capsys, "vllm", "serve", tmp_path, option)[1]
    (advice,) = {change for name in patches for change in before[name]["changes"]}
    assert all(before[name]["changes"] for name in patches)
    after = explained(
        capsys, "vllm", "serve", tmp_path, *follow(advice, [option], monkeypatch)
    )[1]
    assert all(after[name]["active"] for name in patches)


@pytest.mark.full
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("qwen3-30b -tp 7", "must be divisible"),
        ("qwen3-30b -- --no-such-option", "--no-such-option"),
        ("qwen3-30b -tp 2 -- -tp 1", "Give it once"),
    ],
)
def test_what_vllm_refuses_is_an_error_in_its_words(capsys, command, expected):
    assert expected in refusal(capsys, *command.split())


def test_an_unknown_card_or_model_is_refused_at_once(tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(explain, "Engine")
    assert "'H201' is unknown. Give --gpu the nearest of A100" in refusal(
        capsys, "qwen3-30b", "--gpu", "H201"
    )
    assert "is not a path here" in refusal(capsys, tmp_path / "missing")
    (tmp_path / "config.json").write_text("{")
    assert "is not a model's config" in refusal(capsys, tmp_path)


@pytest.mark.parametrize("text", ["H100", " h100 ", "NVIDIA H100", H100])
def test_a_card_is_found_as_people_write_it(text):
    assert find_card(text) == CARDS["H100"]


def test_a_served_gain_is_quoted_only_from_the_same_family_format_and_card():
    def quoted(gpu=H200, **changes):
        like = {"family": "qwen3_moe", "format": "int4"} | changes
        found = gains.alike(gains.SERVED, like, (128, 768, 2048, 8), gpu)
        return found and found.model

    assert quoted() == "qwen3-30b-int4"
    assert quoted(format="fp8-block") == "qwen3-30b"
    assert quoted(format="mxfp4") is quoted(family="glm4_moe") is quoted(H100) is None


@needs_patch("decode-attention")
@pytest.mark.full
@pytest.mark.parametrize(("drafts", "served"), [(0, True), (1, False), (3, False)])
def test_speculation_has_no_served_gain_and_attends_for_its_drafts(
    capsys, drafts, served
):
    method = json.dumps({"method": "mtp", "num_speculative_tokens": drafts})
    options = ["--speculative-config", method] if drafts else []
    found, patches = explained(capsys, "vllm", "serve", "qwen3.5-35b", *options)
    attention = patches["decode-attention"]
    assert attention["active"]
    assert (f"{drafts + 1} queries: wherever" in attention["reason"]) == bool(drafts)
    assert (found["served_gain"] or {}).get("model") == (
        "qwen3.5-35b" if served else None
    )


@needs_block
@pytest.mark.full
def test_a_tower_that_vllm_cannot_build_is_a_warning(tmp_path, capsys):
    text = models.DIMENSIONS["qwen3-30b"] | {"num_hidden_layers": 2}
    thinker = {"model_type": "qwen3_omni_moe_thinker", "text_config": text}
    config = {"model_type": "qwen3_omni_moe", "thinker_config": thinker}
    config["architectures"] = ["Qwen3OmniMoeForConditionalGeneration"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    found, _ = explained(capsys, tmp_path, "--", "--language-model-only")
    assert [kind["layers"] for kind in found["moe"]] == [2]
    assert "meta tensors" in found["warnings"][0]


def test_the_docs_name_every_card():
    sentence = survey.PAGE.read_text().partition("`--gpu` takes")[2].partition(".")[0]
    assert re.findall(r"[A-Z][\w-]+", sentence) == list(CARDS)


def test_the_nearest_gain_has_the_same_kernel_and_format_before_the_same_shape():
    def nearest(shape, gpu=H200, **like):
        found = gains.nearest("moe-dispatch", like, shape, gpu)
        return found.model, found.gpu

    qwen, large = (128, 768, 2048, 8), (128, 2880, 2880, 4)
    assert nearest(qwen, by="block", format="int4")[0] == "qwen3-30b-int4"
    assert nearest(large, by="block", format="int4")[0] == "qwen3-30b-int4"
    assert nearest(large, by="block", format="mxfp4")[0] == "gpt-oss-20b"
    assert nearest(qwen, H100, by="gemv") == ("qwen3-30b", H200)
    assert gains.nearest("linear-gemv", {"format": "int4"}, qwen, H100).gpu == H100
    assert gains.nearest("readiness", {}, qwen, H200) is None


def test_advice_follows_the_reason_and_not_the_subject():
    path = FastPath("path", "Path")
    path.report("stock", setting("VLLM_OVERLAY_MOE_BACKEND", "upstream"), of="NVIDIA")
    path.report("stock", "it has biases", of="LoRA's layer")
    assert from_decisions(path).changes == ["Unset VLLM_OVERLAY_MOE_BACKEND."]
    path.report("GEMV")
    assert from_decisions(path).changes == []


def test_the_survey_lists_every_model_with_the_backend_that_a_real_card_got():
    table = survey.PAGE.read_text().split("<!--")[1]
    assert re.findall(r"\| `(.*?)`", table) == list(MODELS)
    rows = select(report.recorded(ROOT), "moe-block", m=1)
    # That one was measured with `--moe-backend triton`.
    rows = [row for row in rows if row.case["model"] != "qwen3-30b-bf16"]
    assert rows
    for row in rows:
        cells = row.case["model"], row.details["format"], row.details["stock"]
        assert re.search(r"`{}` +\| \d+ +\| {} +\| {} ".format(*cells), table)


@needs_block
@pytest.mark.full
@pytest.mark.timeout(3600)
def test_the_survey_is_current():
    assert survey.render() == survey.PAGE.read_text(), (
        "run python -m vllm_overlay.commands.survey"
    )
