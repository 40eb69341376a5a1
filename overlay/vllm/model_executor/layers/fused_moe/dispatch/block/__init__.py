# SPDX-License-Identifier: Apache-2.0
"""A whole MoE block on a few tokens: router, experts and shared expert."""
