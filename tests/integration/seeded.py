# SPDX-License-Identifier: Apache-2.0
"""As a worker's extension, it gives any engine the load format `seeded`."""

from vllm_overlay.suites.deepseek_v4 import weights  # noqa: F401


class Extension:
    pass
