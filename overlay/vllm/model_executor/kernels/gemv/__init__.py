# SPDX-License-Identifier: Apache-2.0
"""Tensor-core products of a few tokens with weights as vLLM's backends store them."""
