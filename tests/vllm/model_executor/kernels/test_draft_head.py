# SPDX-License-Identifier: Apache-2.0
"""The shortlist through vLLM's logits processor. With no GPU, g++ compiles it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.marks import is_offered

if not is_offered("draft-head"):
    pytest.skip("this vLLM has no draft-head", allow_module_level=True)

from tests.integration.step_graphs.models import smollm2
from tests.sandbox import ROOT
from vllm.config import CacheConfig
from vllm.model_executor.kernels.draft_head import layout, shortlist, tuning
from vllm.model_executor.kernels.gemv.layouts import Tensors
from vllm.model_executor.kernels.jit import nvrtc
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.overlay.paths.draft_head import PATH
from vllm.overlay.reasons import Unsupported, predicate
from vllm.overlay.tunable import errors
from vllm_overlay.harness.cpu_cuda import h200
from vllm_overlay.suites.draft_head.inputs import attached, sharing_a_head

BF16, FP16 = torch.bfloat16, torch.float16


def draw(rows, columns, device, dtype=BF16):
    random = torch.Generator().manual_seed(rows)
    return torch.randn(rows, columns, generator=random).to(device, dtype)


def rough_weights(weights):
    stored = (each.view(torch.uint8).flatten() for each in layout.encode(weights))
    return layout.TiledInt4(*weights.shape).decode(Tensors(*stored))


def in_torch(rough, exact):
    """The logits that the kernels are to give, and which of them are exact."""
    rows = rough.shape[1]
    spare = (0, -rows % shortlist.SEGMENTS)
    places = torch.nn.functional.pad(rough, spare, value=-torch.inf)
    places = places.unflatten(1, (-1, shortlist.SEGMENTS))
    # Of equal ones, the last.
    last = places.shape[1] - 1 - places.flip(1).argmax(1, keepdim=True)
    is_chosen = torch.zeros_like(places, dtype=torch.bool).scatter(1, last, True)
    is_chosen = is_chosen.flatten(1)[:, :rows]
    return torch.where(is_chosen, exact, rough), is_chosen


shapes = pytest.mark.parametrize(
    ("rows", "columns", "dtype", "tokens"),
    [(1000, 320, BF16, 3), (200, 64, FP16, 15), (600, 128, BF16, 40)],
)


@shapes
def test_each_segments_largest_logit_is_exact(device, rows, columns, dtype, tokens):
    # All logits of the first token are below those of the padding.
    weights, x = (
        draw(rows, columns, device, dtype),
        draw(tokens, columns, device, dtype),
    )
    weights[:, 0], x[0, 0] = 2, -100
    models, before = sharing_a_head(weights), PATH.calls["shortlist"]
    with attached(models):
        ours = models["drafter"](x)
        (own,) = models["drafter"].logits_processor.shortlists.values()
        rough = own.kernels[tokens](own.matrix, x)[:, :rows]
    assert PATH.calls["shortlist"] == before + 1
    copy = rough_weights(own.head.weight)[:rows]
    assert errors(copy, weights).max() < 0.15
    assert errors(rough, x.float() @ copy.T).max() < 0.004
    expected, is_chosen = in_torch(rough, (x.double() @ weights.double().T).to(dtype))
    assert torch.equal(ours[~is_chosen], expected[~is_chosen])
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=2**-7)


@shapes
def test_the_targets_logits_all_are(device, rows, columns, dtype, tokens):
    """Apart from the kernels' test, since racecheck fails in cuBLAS's own."""
    models = sharing_a_head(draw(rows, columns, device, dtype))
    x = draw(tokens, columns, device, dtype)
    with attached(models):
        (own,) = models["drafter"].logits_processor.shortlists.values()
        assert torch.equal(models["target"](x), (x @ own.head.weight.T)[:, :rows])


def test_a_reload_renews_the_copy_in_place(device):
    models, x = sharing_a_head(draw(1024, 64, device)), draw(3, 64, device)
    with attached(models):
        (own,) = models["drafter"].logits_processor.shortlists.values()
        address = own.matrix.tensors.values.data_ptr()
        own.head.weight.data.neg_()
        assert errors(models["drafter"](x), models["target"](x)).min() > 1
        finalize_model_weights(models["target"], torch.device(device))
        assert errors(models["drafter"](x), models["target"](x)).max() < 0.15
    assert own.matrix.tensors.values.data_ptr() == address


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda x: (x, x[0, :1].repeat(64)), id="a bias"),
        pytest.param(lambda x: (x.repeat(22, 1), None), id="66 tokens"),
        pytest.param(lambda x: (x[None], None), id="three dimensions"),
        pytest.param(lambda x: (x.repeat(1, 2)[:, 1:65], None), id="unaligned"),
    ],
)
def test_other_calls_are_stocks(device, change):
    models, call = sharing_a_head(draw(64, 64, device)), change(draw(3, 64, device))
    with attached(models):
        target, drafter = (
            n.logits_processor(n.lm_head, *call) for n in models.values()
        )
    assert torch.equal(drafter, target)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (None, None),
        (lambda own, kernel, x: kernel(own.matrix, x), "are not exact"),
        (lambda own, kernel, x: kernel(own.matrix, x).roll(1), "are not the head's"),
    ],
)
def test_a_start_checks_the_kernels(device, monkeypatch, fault, reason):
    with attached(sharing_a_head(draw(512, 64, device))) as heads:
        if fault:
            monkeypatch.setattr(shortlist.Shortlist, "logits", fault)
        found = predicate(heads.checks)()
    assert reason in found if reason else found is None


@pytest.mark.parametrize(
    ("memory", "fixed", "fits"),
    [(9, None, True), (4, None, False), (9, 1, True), (9, 6, True), (6, 3, False)],
)
def test_the_copy_takes_at_most_a_hundredth_of_the_cache(
    monkeypatch, memory, fixed, fits
):
    """In MiB. The copy has 34 KiB."""
    monkeypatch.setattr(tuning, "_why_not_engine", lambda *_: None)
    cache = CacheConfig(kv_cache_memory_bytes=fixed and fixed << 20)
    card = replace(h200(), memory_bytes=memory << 20)
    call = (
        SimpleNamespace(cache_config=cache),
        sharing_a_head(draw(1024, 64, "cpu")),
        card,
    )
    if fits:
        assert len(tuning.offer(*call)) == 1
        return
    with pytest.raises(Unsupported, match="over 1% of the KV cache"):
        tuning.offer(*call)


def test_it_compiles_for_hopper():
    heads = tuning.Heads(shortlist.Rescore(248320, 2048, BF16), [], None, h200())
    for each in (heads.kind, *heads.candidates[0]):
        assert nvrtc.Program(each.source(), each.directories(), h200()).binary


@pytest.mark.full
def test_on_trained_weights_99_drafts_of_100_are_the_exact_heads(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    smollm2(folder := tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    text = " ".join((ROOT / "LICENSE").read_text().split())
    tokenize, weights = (
        AutoTokenizer.from_pretrained(folder),
        model.lm_head.weight.detach(),
    )
    with torch.inference_mode():
        ids = torch.tensor([tokenize(text).input_ids[:1800]])
        x = model.model(ids).last_hidden_state.flatten(0, 1).bfloat16().float()
    exact, rough = ((x @ n.T).bfloat16() for n in (weights, rough_weights(weights)))
    agree = [
        (each.argmax(1) == exact.argmax(1)).float().mean().item()
        for each in (rough, in_torch(rough, exact)[0])
    ]
    print(agree)
    assert agree[0] < 0.99 <= agree[1]
