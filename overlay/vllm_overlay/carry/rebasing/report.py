# SPDX-License-Identifier: Apache-2.0
"""What a rebase found for each patch, as a table and as JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from vllm_overlay.core.output import format_table

# Where a patch's checks and benchmarks are, below the project.
TOOLS = "overlay/vllm_overlay"
State = Literal["clean", "merged", "upstream", "conflicting", "blocked"]


@dataclass(frozen=True)
class Conflict:
    file: str
    # Hunk numbers within the patch's diff of this file, from 1.
    hunks: list[int]
    reason: str

    def __str__(self) -> str:
        hunks = ", ".join(map(str, self.hunks))
        which = f" hunk{'s' * (len(self.hunks) > 1)} {hunks}" if hunks else ""
        return f"{self.file}{which}: {self.reason}"


@dataclass(frozen=True, order=True)
class Problem:
    """A use of upstream's code that the target no longer supports."""

    file: str
    line: int
    message: str

    @property
    def in_tools(self) -> bool:
        return self.file.startswith(TOOLS)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


@dataclass
class Outcome:
    name: str
    state: State
    conflicts: list[Conflict] = field(default_factory=list)
    blocked_by: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    # What could not be checked. It holds nothing up.
    notes: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return self.state in ("conflicting", "blocked")

    @property
    def needs_work(self) -> bool:
        return self.failed or bool(self.problems)


@dataclass(frozen=True)
class Report:
    base: str
    target: str
    version: str | None
    patches: list[Outcome]

    @property
    def needs_work(self) -> bool:
        return any(patch.needs_work for patch in self.patches)

    def as_json(self) -> dict[str, Any]:
        rows = [asdict(row) | {"needs_work": row.needs_work} for row in self.patches]
        return asdict(self) | {"needs_work": self.needs_work, "patches": rows}

    def __str__(self) -> str:
        rows = (
            (
                row.name,
                "already upstream" if row.state == "upstream" else row.state,
                _summary(row),
            )
            for row in self.patches
        )
        details = "\n".join(
            f"- {row.name}: {detail}"
            for row in self.patches
            for detail in (*row.conflicts, *row.problems, *row.notes)
        )
        table = format_table(("patch", "state", "needs work"), rows)
        title = f"The patches for vLLM {self.base}, rebased onto {self.target}:"
        return "\n\n".join(filter(None, (title, table, details)))


def _summary(row: Outcome) -> str:
    parts = [f"waits for {name}" for name in row.blocked_by]
    for count, noun in (
        (len(row.conflicts), "file"),
        (len(row.problems), "API problem"),
    ):
        if count:
            parts.append(f"{count} {noun}{'s' * (count > 1)}")
    return ", ".join(parts)
