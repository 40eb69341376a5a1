# SPDX-License-Identifier: Apache-2.0
"""Serve the sample on this machine's GPU, and compare it with Transformers in FP32.

python -m vllm_overlay.suites.dsv4_portable.verdict
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from vllm_overlay.core.errors import report_errors
from vllm_overlay.harness.gpu import gpu_name
from vllm_overlay.suites.deepseek_v4 import model
from vllm_overlay.suites.deepseek_v4.engine import Engine
from vllm_overlay.suites.dsv4_portable.sample import write_checkpoint

# The indexer picks 512 of 750 keys, and the prompt takes three chunks.
_TOKENS, _CHUNK, STEPS = 3000, 1024, 16
# On an H100 as an sm_80, the distance is 0.07. A wrong indexer makes it 0.31.
TOLERANCE = 0.15


def is_needed() -> bool:
    """Whether DeepSeek-V4 would be served on the portable path here."""
    if not gpu_name() or torch.version.hip:
        return False
    major, _ = torch.cuda.get_device_capability()
    setting = os.environ.get("VLLM_OVERLAY_DSV4_PORTABLE", "").strip()
    return setting == "1" or (major == 8 and setting != "0")


def measure(work: Path, variables: dict[str, str]) -> float:
    write_checkpoint(work / "quantized")
    prompt = model.prompt(_TOKENS)
    with Engine(
        work / "quantized",
        work / "portable.log",
        variables,
        load_format="auto",
        max_model_len=2 * _TOKENS,
        max_num_seqs=1,
        max_num_batched_tokens=_CHUNK,
        kv_cache_memory_bytes=1 << 29,
        compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY"},
    ) as engine:
        answer = engine.send("trace", prompt, STEPS)
        write_checkpoint(work / "exact", quantized=False)
        expected = reference(work / "exact", prompt, STEPS)
        return model.distance(engine.wait(answer)["logprobs"], expected)


def reference(checkpoint: Path, prompt: list[int], steps: int) -> Any:
    """The logits of each step of a forced decode, on the CPU."""
    from transformers import AutoModelForCausalLM

    network, report = AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, output_loading_info=True, use_kernels=False
    )
    assert not report["missing_keys"], report
    tokens = torch.tensor([prompt + [model.FORCED_TOKEN] * (steps - 1)])
    with torch.inference_mode():
        return network(tokens, logits_to_keep=steps, use_cache=False).logits[0]


def main() -> None:
    if is_needed():
        print("Serving a small DeepSeek-V4. This takes minutes.", file=sys.stderr)
        with tempfile.TemporaryDirectory() as work:
            print(measure(Path(work), {}))


if __name__ == "__main__":
    sys.exit(report_errors(main))
