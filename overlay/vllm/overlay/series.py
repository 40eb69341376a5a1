# SPDX-License-Identifier: Apache-2.0
"""The overlay's Prometheus series, whichever process exports them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vllm.overlay_envs import read_manifest


class Series(NamedTuple):
    name: str
    documentation: str
    own_labels: tuple[str, ...] = ()

    @property
    def labels(self) -> list[str]:
        return ["model_name", "engine", *self.own_labels]


INFO = Series(
    "vllm:overlay_info",
    "Always 1. Its labels say which patches are applied.",
    ("digest", "patches"),
)
LEFT_OUT = Series(
    "vllm:overlay_patch_left_out",
    "1 if the patch, or one that it requires, does not fit.",
    ("patch", "state"),
)
ACTIVE = Series(
    "vllm:overlay_fast_path_active",
    "1 if the rank chose the fast path for some layer and size.",
    ("path", "rank"),
)
STEPS = Series(
    "vllm:overlay_steps", "Steps that ran the model, with or without a fast path."
)
SERVED = Series(
    "vllm:overlay_fast_path_steps",
    "Steps that the fast path served, graph replays included.",
    ("path",),
)
GAUGES = INFO, LEFT_OUT, ACTIVE


def states(
    active_by_rank: Mapping[str, list[bool]],
) -> Iterator[tuple[Series, tuple[str, str], int]]:
    """Each sample of the gauges, with its own labels."""
    manifest = read_manifest()
    yield INFO, (manifest.get("digest", ""), ",".join(manifest.get("patches", ()))), 1
    for patch, state in manifest.get("left_out", {}).items():
        yield LEFT_OUT, (patch, state), 1
    for path, ranks in active_by_rank.items():
        for rank, active in enumerate(ranks):
            yield ACTIVE, (path, str(rank)), int(active)
