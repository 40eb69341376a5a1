# SPDX-License-Identifier: Apache-2.0
"""Which engines get step graphs. `tests/integration/step_graphs/` replays them."""

import copy
import re
from pathlib import Path

import pytest
import torch

import vllm
from tests.marks import is_offered
from vllm.config import KVTransferConfig, LoRAConfig
from vllm.overlay.device import Device
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm_overlay.harness import models
from vllm_overlay.suites.context_buckets.graphs import engine_config

if not is_offered("step-graphs"):
    pytest.skip("this vLLM has no step-graphs", allow_module_level=True)

from vllm.overlay import steps
from vllm.overlay.paths.step_graphs import MOST_REQUESTS
from vllm.v1.worker.gpu.prefill_graphs import eligibility as prefill
from vllm.v1.worker.gpu.step_graphs import eligibility, stages

VARIABLE = "VLLM_OVERLAY_STEP_GRAPHS"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    models.write_config(directory, models.SMALL)
    return engine_config(directory)


def reason(config, capability=90):
    return eligibility.why_not_config(config, Device("", capability))


def changed(value, path, setting):
    """A copy that skips vLLM's validation, which would ask for the other GPUs."""
    name, _, rest = path.partition(".")
    value = copy.copy(value)
    setattr(
        value, name, changed(getattr(value, name), rest, setting) if rest else setting
    )
    return value


@pytest.mark.parametrize(
    ("path", "setting", "feature"),
    [
        ("parallel_config.tensor_parallel_size", 8, None),
        ("parallel_config.enable_expert_parallel", True, None),
        ("parallel_config.pipeline_parallel_size", 2, "pipeline parallelism"),
        ("parallel_config.data_parallel_size", 2, None),
        ("parallel_config.decode_context_parallel_size", 2, "context parallelism"),
        ("parallel_config.prefill_context_parallel_size", 2, "context parallelism"),
        ("parallel_config.enable_eplb", True, "expert load balancing"),
        ("parallel_config.enable_fault_tolerance", True, "fault tolerance"),
        ("lora_config", LoRAConfig(), "LoRA"),
        ("kv_transfer_config", KVTransferConfig(), None),
        ("model_config.enable_prompt_embeds", True, "prompt embeddings"),
    ],
)
def test_a_feature_that_they_do_not_support_is_named(config, path, setting, feature):
    expected = feature and f"they do not support {feature}"
    assert reason(changed(config, path, setting)) == expected


@pytest.mark.parametrize("capability", [80, 100, 121])
def test_other_gpus_get_them_on_request(config, capability, monkeypatch):
    assert reason(config, capability).advice == "Set VLLM_OVERLAY_OTHER_GPUS=1."
    monkeypatch.setenv("VLLM_OVERLAY_OTHER_GPUS", "1")
    assert reason(config, capability) is None
    assert reason(config, 75) == "it needs an NVIDIA GPU from Ampere to Blackwell"


@pytest.mark.parametrize(
    ("text", "most"),
    [("", 32), (" Auto ", 32), ("64", 64), ("on", 32), ("off", 0), ("0", 0)],
)
def test_the_variable(config, monkeypatch, text, most):
    monkeypatch.setenv(VARIABLE, text)
    assert MOST_REQUESTS.read() == most
    assert reason(config) == (None if most else f"{VARIABLE} is off")


@pytest.mark.parametrize("text", ["-1", "1.5", "all", "1,2"])
def test_a_bad_value_is_refused_with_the_choices(monkeypatch, text):
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(ValueError, match=f"{VARIABLE}.*Use auto, off"):
        MOST_REQUESTS.read()


def test_the_verified_classes_are_where_they_are_named():
    """A class that moved, and left an import behind, would never match."""
    for name in (
        *(*steps.BUILDERS, *steps._MODEL_STATES, steps._RUNNER, steps._MANAGER),
        *(prefill._FLASH, prefill._GDN, prefill._FLASH_IMPL, prefill._GDN_LAYER),
        *(*eligibility._PROCESSORS, *steps._DRAFTERS, eligibility._SAMPLER),
    ):
        # Some of the modules need a GPU to be imported.
        _, *module, defined = name.split(".")
        source = Path(*vllm.__path__, *module).with_suffix(".py").read_text()
        assert re.search(rf"^class {defined}\b", source, re.M), name


def test_a_drafter_that_was_not_verified_is_named():
    runner = object.__new__(GPUModelRunner)
    runner.cudagraph_manager = object.__new__(ModelCudaGraphManager)
    runner.model_state = object.__new__(DefaultModelState)
    runner.speculative_config = runner.speculator = None
    runner.model = torch.nn.Module()
    assert steps.why_not_runner(runner) is None
    runner.speculative_config, runner.speculator = True, type("Other", (), {})()
    assert steps.why_not_runner(runner).startswith("Other has not been")


class Derived(FlashAttentionMetadataBuilder):
    pass


def test_another_attention_backend_runs_stock():
    found = eligibility._why_not_builder(object.__new__(Derived))
    assert found == "Derived has not been verified with them"


def test_a_stage_that_another_patch_adds_turns_them_off(monkeypatch):
    def postprocess_sampled(self):
        self.watermark.advance()

    assert stages.unknown_stage() is None
    monkeypatch.setattr(GPUModelRunner, "postprocess_sampled", postprocess_sampled)
    assert "postprocess_sampled calls advance" in stages.unknown_stage()
