# SPDX-License-Identifier: Apache-2.0
"""A kernel for the squared ReLU."""

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import choice

ENABLED = choice(
    "VLLM_OVERLAY_TOY_RELU2",
    ("on", "off"),
    affects_compile_cache=True,
    ranks_must_agree=True,
)
PATH = FastPath(
    "toy-relu2",
    "Toy ReLU",
    (ENABLED,),
    serves="models with a squared ReLU",
    offer=("before_capture", "vllm.model_executor.kernels.toy_relu2.offer"),
)
