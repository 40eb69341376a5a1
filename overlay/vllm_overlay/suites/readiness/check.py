# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `readiness`."""

import os
from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

from vllm.overlay.fast_path import Decision
from vllm.overlay.paths import fast_paths
from vllm.v1.executor.abstract import Executor
from vllm_overlay.harness.finding import Finding


def findings() -> Iterator[Finding]:
    """Through vLLM's warm-up, for an executor whose one worker has no model."""
    executor = SimpleNamespace(
        collective_rpc=lambda method: [method(None)] if callable(method) else []
    )
    path = fast_paths()[0]
    for on, expected in ((False, "refused"), (True, "starts")):
        with (
            mock.patch.dict(os.environ, VLLM_OVERLAY_REQUIRE=path.name),
            mock.patch.dict(
                path.decisions,
                {Decision(path.title, on, "its choice"): None},
                clear=True,
            ),
        ):
            try:
                Executor.compile_or_warm_up_model(executor)
                outcome = "starts"
            except RuntimeError:
                outcome = "refused"
        what = f"a required fast path is {'on' if on else 'off'}"
        yield Finding(what, "starts", outcome, outcome == expected)
