# SPDX-License-Identifier: Apache-2.0
"""Which attention vLLM's DeepSeek-V4 picks on each GPU, and what is refused."""

from functools import reduce

import pytest
import torch

from tests.cards import card
from vllm.config import LoRAConfig, SpeculativeConfig
from vllm.models.deepseek_v4.nvidia.model import _select_dsv4_attn_cls
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm_overlay.suites.context_buckets.graphs import engine_config

SWITCH = "VLLM_OVERLAY_DSV4_PORTABLE"
PORTABLE, STOCK = "PortableAttention", "DeepseekV4FlashMLAAttention"


@pytest.fixture(scope="module")
def config():
    return engine_config(max_model_len=4096)


@pytest.fixture
def choose(config, monkeypatch):
    def on(capability):
        answer = DeviceCapability(*divmod(capability, 10))
        with monkeypatch.context() as gpu, card(capability):
            gpu.setattr(current_platform, "is_cuda", lambda: True)
            method = staticmethod(lambda *_, **__: answer)
            gpu.setattr(type(current_platform), "get_device_capability", method)
            return _select_dsv4_attn_cls(config).__name__

    return on


@pytest.mark.parametrize(
    ("capability", "setting", "expected"),
    [
        *((capability, "auto", PORTABLE) for capability in (80, 86, 89)),
        (90, "auto", STOCK),
        (100, "auto", STOCK),
        (120, "auto", "DeepseekV4FlashInferSM120Attention"),
        (90, "1", PORTABLE),
        (80, "0", STOCK),
    ],
)
def test_it_runs_only_where_stock_cannot_or_when_forced(
    choose, monkeypatch, capability, setting, expected
):
    monkeypatch.setenv(SWITCH, setting)
    assert choose(capability) == expected


@pytest.mark.parametrize(("capability", "setting"), [(70, ""), (75, ""), (100, "1")])
def test_another_gpu_is_refused(choose, monkeypatch, capability, setting):
    monkeypatch.setenv(SWITCH, setting)
    with pytest.raises(ValueError, match=r"needs compute capability 8\.0"):
        choose(capability)


def drafts(method):
    speculative = object.__new__(SpeculativeConfig)
    speculative.method = method
    return speculative


@pytest.mark.parametrize(
    ("path", "value", "fix"),
    [
        ("model_config.dtype", torch.float16, "--dtype bfloat16"),
        ("model_config.quantization", "modelopt_fp4", "DeepSeek's own checkpoint"),
        ("model_config.hf_config.index_topk", 300, "--hf-overrides"),
        ("model_config.max_model_len", (1 << 20) + 1, "--max-model-len"),
        ("scheduler_config.max_num_batched_tokens", 65536, "--max-num-batched-tokens"),
        ("parallel_config.decode_context_parallel_size", 2, "pipeline parallelism"),
        ("lora_config", LoRAConfig(), "--enable-lora"),
        ("speculative_config", drafts("dspark"), '"method": "mtp"'),
        ("attention_config.backend", AttentionBackendEnum.FLASHMLA, "--attention-back"),
        ("kernel_config.moe_backend", "deep_gemm_mega_moe", "--moe-backend"),
    ],
)
def test_a_feature_that_it_lacks_is_refused_with_the_fix(
    config, choose, monkeypatch, path, value, fix
):
    *owners, name = path.split(".")
    monkeypatch.setattr(reduce(getattr, owners, config), name, value)
    with pytest.raises(ValueError, match=f"takes the portable path here.*{fix}"):
        choose(80)


@pytest.mark.parametrize(
    ("name", "value"),
    [("VLLM_BATCH_INVARIANT", "1"), ("VLLM_OVERLAY_INDEXER_BACKEND", "upstream")],
)
def test_a_variable_that_it_cannot_honour_is_named(choose, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"Unset {name}"):
        choose(89)
