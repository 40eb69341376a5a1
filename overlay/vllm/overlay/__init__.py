# SPDX-License-Identifier: Apache-2.0
"""What the overlay's fast paths share.

`vllm.envs` imports `paths`, so neither that nor what it imports may import the rest of
vLLM at module level.
"""
