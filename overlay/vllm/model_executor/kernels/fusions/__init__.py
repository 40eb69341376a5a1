# SPDX-License-Identifier: Apache-2.0
"""Norms and rotary embeddings at a few tokens, which neighbours may take over."""
