# SPDX-License-Identifier: Apache-2.0
"""Start vLLM for GPUs that are not there, so that it chooses as it would on them.

`explain` and the tests use this, each in a process of its own. Serving never does.
"""
