# SPDX-License-Identifier: Apache-2.0
"""The overlay's environment variables, which `vllm.envs` registers as its own.

Every registered variable is a factor of the torch.compile cache key, and is
accepted by `--fail-on-environ-validation`.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm.overlay.paths import all_variables


def read_manifest() -> dict[str, Any]:
    """The digest and the patches of this merged tree. Empty in a patched checkout."""
    manifest = Path(__file__).with_name("overlay_manifest.json")
    return json.loads(manifest.read_bytes()) if manifest.exists() else {}


overlay_variables: dict[str, Callable[[], object]] = {
    # Read-only: it comes from the tree, whatever the environment says.
    "VLLM_OVERLAY_DIGEST": lambda: read_manifest().get("digest"),
    # The shim has already acted on these, and the digest covers their effect. Their
    # text, such as the cache's location, must not invalidate compiled graphs.
    "VLLM_OVERLAY_ALLOW_UNTESTED": lambda: None,
    "VLLM_OVERLAY_CACHE": lambda: None,
    "VLLM_OVERLAY_DISABLE": lambda: None,
    "VLLM_OVERLAY_PATCHES": lambda: None,
    "VLLM_OVERLAY_REQUIRE": lambda: None,
    # It changes nothing that is compiled.
    "VLLM_OVERLAY_METRICS_ADDRESS": lambda: None,
} | {
    name: read
    for variable in all_variables()
    for name, read in variable.registrations().items()
}
