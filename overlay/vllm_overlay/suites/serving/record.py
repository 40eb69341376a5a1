# SPDX-License-Identifier: Apache-2.0
"""The measurements so far, kept in the JSON file so that a run can resume."""

import hashlib
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from vllm_overlay.core import launch
from vllm_overlay.core.merge import current_merge
from vllm_overlay.harness import results
from vllm_overlay.harness.server import ARMS

Case = dict[str, Any]
ByArm = dict[str, dict[str, Any]]


def digest(*settings: object) -> str:
    """Cover what a resumed run must share with the one that it continues."""
    variables = sorted(
        each for each in os.environ.items() if each[0].startswith("VLLM_")
    )
    launch.enable()
    from vllm import envs

    tables = getattr(envs, "VLLM_OVERLAY_MOE_TABLES_DIGEST", None)
    setup = (*settings, current_merge().digest, tables, variables)
    return hashlib.sha256(repr(setup).encode()).hexdigest()[:16]


class Record:
    """An area's rows on one GPU. The file's other rows are kept.

    A row counts only if it has the same `setup`: a digest of all else that could
    change a time. `timed` names the figure that becomes a row's two times.
    """

    def __init__(
        self, path: Path | None, area: str, gpu: str, setup: str, timed: str
    ) -> None:
        self._path, self._area, self._gpu = path, area, gpu
        self._setup, self._timed = setup, timed
        self._rows = results.select(results.saved_in(path), area)
        self._figures: dict[str, ByArm] = defaultdict(dict)
        for row in self._rows:
            if (row.gpu, row.details.get("setup")) == (gpu, setup):
                arms = self.of(row.case)
                arms |= {arm: own for arm, own in row.details.items() if arm != "setup"}
                for arm, us in zip(ARMS, (row.stock_us, row.overlay_us), strict=True):
                    arms[arm] = arms.get(arm, {}) | {timed: us}

    def of(self, case: Case) -> ByArm:
        return self._figures[json.dumps(case, sort_keys=True)]

    def lacking(
        self, cases: list[Case], arms: list[str], field: str | None = None
    ) -> list[Case]:
        """The cases in which one of these arms has no such figure, or no time, yet."""
        field = field or self._timed
        return [
            case
            for case in cases
            if any(field not in self.of(case).get(arm, {}) for arm in arms)
        ]

    def add(self, case: Case, new: ByArm) -> None:
        """Add figures by arm, and save the row once stock and overlay are timed."""
        for arm, figures in new.items():
            self.of(case).setdefault(arm, {}).update(figures)
        if self.lacking([case], list(ARMS)):
            return
        details = {arm: dict(figures) for arm, figures in self.of(case).items()}
        stock, overlay = (details[arm].pop(self._timed) for arm in ARMS)
        row = results.Row(
            self._area,
            case,
            self._gpu,
            stock,
            overlay,
            details | {"setup": self._setup},
        )
        others = [old for old in self._rows if (old.gpu, old.case) != (self._gpu, case)]
        self._rows = [*others, row]
        if self._path and (self._path.is_file() or not self._path.exists()):
            self.save()

    def save(self) -> None:
        results.save(self._path, self._rows)
