# SPDX-License-Identifier: Apache-2.0
"""DeepSeek-V4.1 cut to four layers, with one indexer of each kind."""

import json

from vllm_overlay.suites.deepseek_v4 import model

# The first indexer scores all keys, the second also picks candidate blocks, and the
# third scores only those.
RATIOS = (0, 2, 1, 1)
CHANGES = {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "kv_source_layer_ids": [1, 2],
    "index_source_layer_ids": [1, 2, 3],
    "candidate_source_layer_id": 2,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "index_n_heads": 32,
    "moe_intermediate_size": 256,
    **{"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "rms_norm_eps": 1e-6},
    **{"rope_theta": 10000, "compress_rope_theta": 160000, "num_key_value_heads": 1},
    **{"n_shared_experts": 1, "norm_topk_prob": True, "scoring_func": "sqrtsoftplus"},
    **{"routed_scaling_factor": 1.5, "swiglu_limit": 10.0, "hidden_act": "silu"},
}
# It nests all else in `text_config`.
OUTER = ("architectures", "model_type", "quantization_config", "dtype")


def write_config(directory, **more):
    model.write_config(directory, RATIOS, **CHANGES | more)
    text = json.loads((directory / "config.json").read_text())
    outer = {name: text.pop(name) for name in OUTER}
    (directory / "config.json").write_text(json.dumps(outer | {"text_config": text}))
