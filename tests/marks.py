# SPDX-License-Identifier: Apache-2.0
"""Marks for single cases of a parametrized test."""

import pytest

from vllm_overlay.core.merge import current_merge
from vllm_overlay.suites.moe_dispatch.block_models import has_block

needs_block = pytest.mark.skipif(not has_block(), reason="this vLLM has no fused block")


def full(*values, id=None):
    """A slow case, which runs only with `--full`."""
    return pytest.param(*values, marks=pytest.mark.full, id=id)


def is_offered(patch):
    """Whether the installed release of vLLM gets the patch."""
    return patch in current_merge().names("applied")


def needs_patch(name):
    return pytest.mark.skipif(not is_offered(name), reason=f"this vLLM has no {name}")
