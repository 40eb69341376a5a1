# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `context-buckets`."""

import os
from collections.abc import Iterator
from unittest import mock

from vllm_overlay.harness.finding import Finding
from vllm_overlay.suites.context_buckets.graphs import (
    engine_config,
    graph_manager,
    replayed,
)

_LONGEST = 140000


def findings() -> Iterator[Finding]:
    with mock.patch.dict(os.environ, VLLM_OVERLAY_CONTEXT_BUCKETS="auto"):
        manager = graph_manager(engine_config(max_model_len=_LONGEST))
    for tokens, expected in ((2048, 2048), (2049, _LONGEST)):
        bound = replayed(manager, [5, tokens]).context_bound or _LONGEST
        what = f"the graph's bound at {tokens} tokens"
        yield Finding(what, str(_LONGEST), str(bound), bound == expected)
