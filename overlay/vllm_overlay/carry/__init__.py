# SPDX-License-Identifier: Apache-2.0
"""Carry the patches with git: apply them to a checkout, export edits, and rebase."""

UPSTREAM = "https://github.com/vllm-project/vllm.git"
