# SPDX-License-Identifier: Apache-2.0
"""The measurements so far, kept in the JSON file so that a run can resume."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from vllm_overlay.harness import results
from vllm_overlay.harness.server import ARMS


class Record:
    """The rows of one model on one GPU. The file's other rows are kept.

    A row counts only if it has the same `setup`: a digest of all else that could
    change a time.
    """

    def __init__(self, path: Path | None, model: str, gpu: str, setup: str) -> None:
        self._path, self._model, self._gpu, self._setup = path, model, gpu, setup
        self._rows = results.select(results.saved_in(path), "serve")
        # By batch size and then by arm.
        self.figures: dict[int, dict[str, dict[str, Any]]] = defaultdict(
            lambda: {arm: {} for arm in ARMS}
        )
        for row in filter(self._is_ours, self._rows):
            if row.details.get("setup") == setup:
                for arm, us in zip(ARMS, (row.stock_us, row.overlay_us), strict=True):
                    figures = row.details.get(arm, {}) | {"token_us": us}
                    self.figures[int(row.case["batch"])][arm] = figures

    def lacking(self, field: str, batches: list[int], arms: list[str]) -> list[int]:
        """The batch sizes at which one of these arms has no such figure yet."""
        return [
            batch
            for batch in batches
            if any(field not in self.figures[batch][arm] for arm in arms)
        ]

    def add(self, batch: int, new: dict[str, dict[str, Any]]) -> None:
        """Add figures by arm, and save the row once both arms have been timed."""
        for arm, figures in new.items():
            self.figures[batch][arm].update(figures)
        if self.lacking("token_us", [batch], list(ARMS)):
            return
        details = {arm: dict(figures) for arm, figures in self.figures[batch].items()}
        stock, overlay = (details[arm].pop("token_us") for arm in ARMS)
        case = {"model": self._model, "batch": batch}
        row = results.Row(
            "serve", case, self._gpu, stock, overlay, details | {"setup": self._setup}
        )
        others = [old for old in self._rows if not self._is_ours(old, batch)]
        self._rows = [*others, row]
        if self._path and (self._path.is_file() or not self._path.exists()):
            self.save()

    def save(self) -> None:
        results.save(self._path, self._rows)

    def _is_ours(self, row: results.Row, batch: int | None = None) -> bool:
        case = {"model": self._model, "batch": batch or row.case.get("batch")}
        return (row.area, row.gpu, row.case) == ("serve", self._gpu, case)
