# SPDX-License-Identifier: Apache-2.0
"""`calibrate MODEL` takes the layers' format and shape from vLLM."""

import json

import pytest

from tests.integration.moe_block import cases
from tests.integration.moe_block.loading import run_module
from tests.marks import full, needs_block
from tests.targets import own_files
from vllm_overlay.harness import models

pytestmark = needs_block
ONE_LAYER = models.SMALL | cases.QWEN | {"num_hidden_layers": 1}
UNEVEN = ONE_LAYER | {"moe_intermediate_size": 768, "num_key_value_heads": 4}
IN_BF16 = ["model.layers.0.mlp.experts", "model.layers.0.mlp.gate"]
SKIPPED = cases.FP8 | {"modules_to_not_convert": IN_BF16}
ERNIE = {
    "architectures": ["Ernie4_5_MoeForCausalLM"],
    "model_type": "ernie4_5_moe",
    **{"moe_num_experts": 8, "moe_k": 6, "moe_layer_start_index": 0},
    **{"moe_intermediate_size": 512, "moe_num_shared_experts": 0},
    **{"num_key_value_heads": 2, "num_experts": None, "num_experts_per_tok": None},
}


@pytest.mark.parametrize(
    ("config", "ranks", "options", "key"),
    [
        (UNEVEN, 4, {}, ("fp8-block", [12, 192, 256, 3], 1)),
        full(
            UNEVEN,
            2,
            {"enable_expert_parallel": True, "moe_backend": "triton"},
            ("fp8-block", [6, 768, 256, 3], 2),
        ),
        full(
            cases.quantized(ONE_LAYER, SKIPPED),
            1,
            {"moe_backend": "triton"},
            ("bf16", [12, 128, 256, 3], 1),
        ),
        full(ONE_LAYER | ERNIE, 2, {}, ("fp8-block", [8, 256, 256, 6], 1)),
    ],
)
def test_it_saves_the_entry_that_a_rank_will_look_for(
    tmp_path, config, ranks, options, key
):
    models.write_config(tmp_path, config)
    text = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    arguments = tmp_path, ranks, json.dumps(options)
    done = run_module(
        "tests.integration.moe_block.probes", *arguments, **own_files(tmp_path)
    )
    assert "saved as fused block from M=1" in done.stdout
    linears = list(tmp_path.glob("cache/overlay/linear-gemv-*.json"))
    assert len(linears) == done.stdout.count("\nLinear GEMV for") > 0
    (table,) = (tmp_path / "tables").glob("dispatch2-*.json")
    (entry,) = json.loads(table.read_text())["entries"]
    shape = list(entry["shape"].values())
    assert (entry["format"], shape, entry["expert_parallel_size"]) == key
