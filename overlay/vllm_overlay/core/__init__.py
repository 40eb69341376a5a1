# SPDX-License-Identifier: Apache-2.0
"""All that the shim runs: read the patch set, merge it, and cache the tree.

Every vLLM process imports this, so it uses the standard library only.
"""
