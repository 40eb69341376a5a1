# SPDX-License-Identifier: Apache-2.0
"""Start small models of vLLM's MoE architectures on an absent H200, one after another.

python -m tests.integration.absent_card.architectures DIRECTORY [ARCHITECTURE...]

Each leaves a log and, if it starts, a JSON file. With no names, it takes all for which
there is a default config. The block's trials run, and their verdicts are ignored, since
no kernel computes.
"""

import json
import multiprocessing
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from tests.integration.absent_card import hopper, routers

EXPERTS = re.compile(r"(num|n)_(local_|routed_)?experts|moe_num_experts")
WIDTHS = re.compile(r".*(intermediate_size(_mlp)?|ffn_hidden_size|expert_hidden_dim)")
LAYERS, VOCABULARY = 4, 512
# What checkpoints set and vLLM needs, though some default configs lack it.
FROM_CHECKPOINTS = {
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "route_norm": True,
    "score_func": "sigmoid",
    "route_scale": 1.0,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 4,
    "output_gate_type": "silu",
}
OF_ONE_MODEL = {
    "HYV3ForCausalLM": {"expert_hidden_dim": 128},
    "Lfm2MoeForCausalLM": {"layer_types": ["conv", "full_attention"] * 2},
    "MiniMaxM2ForCausalLM": {"rotary_dim": 64, "scoring_func": "sigmoid"},
    "DeepseekV4ForCausalLM": {"topk_method": "noaux_tc"},
}
IS_STOCK = os.environ.get("VLLM_OVERLAY_DISABLE") == "all"


def default_configs():
    """By architecture."""
    from transformers import CONFIG_MAPPING
    from transformers.models.auto import modeling_auto as auto

    from vllm.model_executor.models.registry import ModelRegistry
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    known = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items()
    known = [*known, *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()]
    types = {name: model_type for model_type, name in known}
    own = {name.replace("_", "").replace("-", ""): name for name in _CONFIG_REGISTRY}
    found = {}
    for name in sorted(ModelRegistry.get_supported_archs()):
        model_type = types.get(name) or own.get(name.partition("For")[0].lower())
        with suppress(Exception):  # It has none, or needs arguments.
            registry = _CONFIG_REGISTRY if model_type in _CONFIG_REGISTRY else None
            config = (registry or CONFIG_MAPPING)[model_type]()
            settings = config.get_text_config().to_dict().items()
            if any(EXPERTS.fullmatch(key) and value > 1 for key, value in settings):
                found[name] = config
    return found


def shrink(settings):
    """In place. The hidden size stays, since much else has to fit it."""
    layers = settings.get("num_hidden_layers")
    for key, value in settings.items():
        if isinstance(value, dict):
            shrink(value)
        elif isinstance(value, list) and len(value) == layers:
            settings[key] = value[:LAYERS]
        elif type(value) is not int:
            continue
        elif EXPERTS.fullmatch(key):
            settings[key] = min(value, 32)
        elif WIDTHS.fullmatch(key):
            settings[key] = min(value, 128)
        elif key in ("num_hidden_layers", "num_layers"):
            settings[key] = min(value, LAYERS)
        elif key == "first_k_dense_replace":
            settings[key] = min(value, 1)
        elif key == "vocab_size":
            settings[key] = VOCABULARY
        elif key.endswith("token_id"):
            settings[key] = value % VOCABULARY
    return settings


def ignore_verdicts():
    from vllm.model_executor.layers.fused_moe.dispatch.block.tuning import Blocks
    from vllm.overlay import tuner

    coarse = Blocks.why_not_member
    hopper.skip_trials({})
    tuner.check = lambda own: isinstance(own, Blocks) and list(own.checks())
    Blocks.why_not_member = lambda *layer: coarse(*layer) and None


def start(directory, name, config):
    with (directory / f"{name}.log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    model = directory / name
    model.mkdir(exist_ok=True)
    settings = shrink(config.to_dict()) | {"architectures": [name], "dtype": "bfloat16"}
    text = settings.get("text_config") or settings
    for key, value in (FROM_CHECKPOINTS | OF_ONE_MODEL.get(name, {})).items():
        if text.get(key) is None:
            text[key] = value
    (model / "config.json").write_text(json.dumps(settings))
    options = {"moe_backend": "triton", "gdn_prefill_backend": "triton"}
    options |= {"language_model_only": True, "max_model_len": 256}
    llm = hopper.start(str(model), options)
    states = (m for m in llm.get_metrics() if m.name == "vllm:overlay_fast_path_active")
    result = {
        "active": {each.labels["path"]: each.value for each in states},
        "captured": hopper.captured,
    }
    (directory / f"{name}.json").write_text(json.dumps(result))
    sys.stdout.flush()
    os._exit(0)  # vLLM's shutdown asks the driver.


def main(directory, *names):
    if IS_STOCK:
        hopper.install_for_stock(90, hopper.note)
    else:
        hopper.install(90)
        ignore_verdicts()
    routers.install()
    from vllm import _custom_ops

    # An operator that launches nothing has no tensors to return.
    _custom_ops.hy_v4_ihc_boundary_supported = lambda *_: False
    from vllm.model_executor.models import registry

    # It would import vLLM again for each architecture.
    registry._run_in_subprocess = lambda function: function()
    import vllm.v1.worker.gpu_worker  # noqa: F401

    for name, config in default_configs().items():
        if name in names or not names:
            arguments = Path(directory), name, config
            child = multiprocessing.get_context("fork").Process(
                None, start, "", arguments
            )
            child.start()
            child.join(300)
            child.kill()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
