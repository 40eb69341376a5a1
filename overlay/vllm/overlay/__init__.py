# SPDX-License-Identifier: Apache-2.0
"""What the overlay's fast paths share.

`vllm.envs` imports this package, so nothing in it but `warmup` may import the rest of
vLLM at module level.
"""
