# SPDX-License-Identifier: Apache-2.0
"""Small checkpoints with trained weights, from Hugging Face or its cache."""

import sys
from pathlib import Path

from tests.sandbox import run
from vllm_overlay.core import launch

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
# In another process, because the tests' own is offline.
_DOWNLOAD = """
import sys
from huggingface_hub import hf_hub_download, try_to_load_from_cache
name, *files = sys.argv[1:]
for file in files:
    print(try_to_load_from_cache(name, file) or hf_hub_download(name, file))
"""
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def files_of(name):
    """The weights come last."""
    env = launch.environment(HF_HUB_OFFLINE="0")
    done = run(sys.executable, "-c", _DOWNLOAD, name, *_FILES, env=env)
    return list(map(Path, done.stdout.splitlines()))
