# SPDX-License-Identifier: Apache-2.0
"""The shim: stands in front of the installed vLLM and runs the patched one.

The real package starts in this same module object. Replacing the entry in
`sys.modules` instead would show other threads a half-built module.
"""

from vllm_overlay.core.shim import activate as _activate  # noqa: F401

globals().pop("_activate")(globals())
