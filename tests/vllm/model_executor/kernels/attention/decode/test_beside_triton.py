# SPDX-License-Identifier: Apache-2.0
"""Through vLLM's Triton backend, whose own kernels the interpreter runs."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.marks import full, is_offered

if not is_offered("decode-attention"):
    pytest.skip("this vLLM has no decode-attention", allow_module_level=True)

from vllm.config import CUDAGraphMode, VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels.attention.decode import tuning
from vllm.model_executor.kernels.attention.decode.launch import Chosen
from vllm.model_executor.kernels.attention.decode.stock import as_in_a_graph
from vllm.model_executor.kernels.attention.decode.trial import Trial
from vllm.overlay.paths.decode_attention import PATH
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl
from vllm_overlay.harness.cpu_cuda import h200, kernels_on
from vllm_overlay.suites.decode_attention.inputs import TOLERANCE

FP16 = torch.float16


@pytest.fixture
def attach(device, monkeypatch):
    """Makes a layer like gpt-oss's, with the kernels for that many queries."""
    if device == "cpu":  # Stock's cache write asks.
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))

    def layer_for(queries):
        sinks = torch.linspace(-2, 6, 8, dtype=FP16, device=device)
        layer = TritonAttentionImpl(8, 64, 0.125, 2, None, 32, "auto", sinks=sinks)
        kernels = tuning.kernels_for(tuning.heads_of(layer, FP16), small, queries)
        layer.decode_attention = Chosen({kernels: 4})
        return layer, kernels

    with kernels_on(device) as card:
        small = replace(card, sms=32)
        yield layer_for


@pytest.mark.parametrize("queries", [1, full(3)])
def test_the_output_and_the_cache_are_stocks(device, attach, queries):
    layer, kernels = attach(queries)
    ours, stock = (
        Trial.make(layer, FP16, device, (70, 5), [queries] * 2) for _ in range(2)
    )
    before = PATH.calls[kernels.route]
    outputs = ours.run(), tuning.run_with(None, stock)
    assert PATH.calls[kernels.route] == before + 1
    assert max(map(ours.error, outputs)) < TOLERANCE
    assert torch.equal(ours.cache, stock.cache)


def test_stock_is_timed_with_its_splits(device, attach):
    layer, kernels = attach(1)
    config = VllmConfig()
    config.model_config = SimpleNamespace(
        get_num_attention_heads=lambda _: 8, rswa_window=None
    )
    config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
    with set_current_vllm_config(config):
        trial = as_in_a_graph(Trial.make(layer, FP16, device, (70,)))
    trial.batch.softmax_segm_max.fill_(torch.nan)
    assert trial.error(tuning.run_with(None, trial)) < TOLERANCE
    assert not trial.batch.softmax_segm_max.isnan().all()
    assert tuning.Attentions(kernels, [layer], device).sizes


@pytest.mark.parametrize(
    "change", [{"causal": False}, {"mm_prefix_range_tensor": torch.zeros(1)}]
)
def test_other_masks_are_left_to_stock(device, attach, change):
    layer, _ = attach(3)
    trial = Trial.make(layer, FP16, device, (20,), [3])
    batch, output = replace(trial.batch, **change), trial.query.clone()
    call = trial.module, trial.query, trial.cache, batch, output
    assert not layer.decode_attention.attend(layer, *call)


@pytest.mark.parametrize(
    ("other_gpus", "lookback", "reason"),
    [
        ("1", -1, None),
        ("1", 0, "the layer attends in chunks"),
        ("0", -1, "vLLM chose TritonAttentionImpl"),
    ],
)
def test_it_serves_there_only_if_asked(
    attach, monkeypatch, other_gpus, lookback, reason
):
    monkeypatch.setenv("VLLM_OVERLAY_OTHER_GPUS", other_gpus)
    layer, _ = attach(1)
    layer.chunk_lookback = lookback
    module = SimpleNamespace(
        impl=layer, dtype=FP16, kv_cache_torch_dtype=FP16, head_size_v=64
    )
    module.kv_cache_dtype, module.attn_type = "auto", layer.attn_type
    assert tuning._why_not_layer(module, VllmConfig(), h200()) == reason
