# SPDX-License-Identifier: Apache-2.0
"""Divide by two with a shift."""

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import choice

PATH = FastPath(
    "toy-halves",
    "Toy halves",
    (
        choice(
            "VLLM_OVERLAY_TOY_HALVES",
            ("on", "off"),
            affects_compile_cache=True,
            ranks_must_agree=True,
        ),
    ),
)
