# SPDX-License-Identifier: Apache-2.0
"""Decide which patch sets a rebase moves, and from which release."""

from dataclasses import dataclass
from itertools import takewhile

from vllm_overlay.carry.patch_set.full_patch import FullPatch
from vllm_overlay.carry.patch_set.stack import load_stack
from vllm_overlay.core.private import PrivateSet
from vllm_overlay.core.series import Series, version_order


@dataclass(frozen=True)
class Plan:
    sets: list[Series]
    base: str
    # How many sets, from the first, are for the target already. They count as part of
    # vLLM on both sides of the rebase.
    fixed: int

    @classmethod
    def choose(cls, sets: list[Series], target: str, base: str | None) -> "Plan":
        """Either version may be unknown. The base is then a supported release."""
        ready = len(list(takewhile(lambda each: supports(each, target), sets)))
        fixed = ready if ready < len(sets) else int(len(sets) > 1)
        first = sets[fixed]
        if isinstance(first, PrivateSet) and not first.has_base and not base:
            releases = sets[0].releases()
            older = (r for r in releases if version_order(r) < version_order(target))
            base = next(older, target)
        return cls(sets, first.for_version(base or target).release(), fixed)

    @property
    def moving(self) -> list[Series]:
        return [each.for_version(self.base) for each in self.sets[self.fixed :]]

    def below(self, release: str) -> dict[str, FullPatch]:
        """The patches of the fixed sets."""
        return load_stack(self.sets[: self.fixed], release)

    def entries(self) -> dict[str, FullPatch]:
        below = self.below(self.base)
        stack = load_stack(self.sets, self.base)
        return {name: entry for name, entry in stack.items() if name not in below}


def supports(series: Series, version: str) -> bool:
    return bool(version) and version in series.releases()
