# SPDX-License-Identifier: Apache-2.0
"""Decode with one of a model's layers, and write what happened to a JSON file.

python -m tests.integration.decode_gdn.layer FILE MODEL
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch

from tests.integration.moe_block import loading
from tests.integration.step_graphs import models


def main(path, name):
    loading.prepare_card()
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.kernels.decode_gdn import trial, tuning
    from vllm.model_executor.kernels.decode_gdn.layer import weights_of
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
    from vllm.overlay.device import current_device
    from vllm.overlay.paths.decode_gdn import PATH
    from vllm.overlay.reasons import predicate
    from vllm.overlay.tunable import WINS, errors
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
    from vllm_overlay.harness.loading import load_model_and_config

    with tempfile.TemporaryDirectory() as work:
        getattr(models, name)(Path(work))
        model, config = load_model_and_config(work)
    (nets,) = tuning.offer(config, model, current_device())
    layer, kind = nets.layers[0], nets.kind
    device = layer.A_log.device
    for own, random in zip(
        weights_of(layer)[:5], trial.random_weights(kind, device), strict=False
    ):
        own.data.copy_(random)
    x = torch.randn(4, layer.hidden_size).to(device, kind.dtype)

    def decode(mode=CUDAGraphMode.NONE, **changes):
        """Three tokens and one of padding: the output, the states and the count."""
        step = trial.random_step(kind, 3, device)
        layer.kv_cache = (
            (step.windows if is_conv_state_dim_first() else step.windows.mT),
            step.states,
        )
        counts = dict.fromkeys(
            ("num_decodes", "num_decode_tokens", "num_actual_tokens"), 3
        )
        others = (
            "num_prefills",
            "num_prefill_tokens",
            "num_spec_decodes",
            "num_spec_decode_tokens",
        )
        batch = GDNAttentionMetadata(
            **counts | dict.fromkeys(others, 0) | changes,
            non_spec_state_indices_tensor=step.slots,
        )
        PATH.calls.clear()
        with set_forward_context(
            {layer.prefix: batch}, config, cudagraph_runtime_mode=mode
        ):
            if changes:  # Stock would want a whole prefill's metadata.
                return layer.fused_decode(x, None)
            return layer(x)[:3], step.states[1:].flatten(1), PATH.calls["gdn"]

    with torch.inference_mode():
        stock = decode()
        result = {"refusal": loading.HAS_CARD and predicate(nets.checks)()}
        nets.attach(kind, {1: [WINS], 4: [WINS]})
        ours = decode()
        result["errors"] = [errors(ours[n], stock[n]).max().item() for n in (0, 1)]
        result["a prefill"] = decode(num_prefills=1) is not None
        calls = {
            "stock": stock,
            "ours": ours,
            "in pieces": decode(CUDAGraphMode.PIECEWISE),
        }
        with layer.norm.register_forward_hook(lambda *_: None):
            calls["with a hook"] = decode()
        calls["afterwards"] = decode()
        layer._forward_core = lambda **_: None
        calls["replaced"] = decode()
    result["calls"] = {name: each[2] for name, each in calls.items()}
    Path(path).write_text(json.dumps(result))
    os._exit(0)  # vLLM's shutdown asks the driver.


if __name__ == "__main__":
    main(*sys.argv[1:])
