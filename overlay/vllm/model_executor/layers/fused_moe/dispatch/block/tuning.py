# SPDX-License-Identifier: Apache-2.0
"""Offer the tuner each kind of MoE layer, with the fused block's tilings."""

import itertools
from collections.abc import Iterator

import torch

import vllm.envs as envs
from vllm.model_executor.layers.fused_moe.dispatch import table
from vllm.model_executor.layers.fused_moe.dispatch.block.launch import source_for
from vllm.model_executor.layers.fused_moe.dispatch.block.layer import MoEBlock
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import EVERY_SIZE, Kind
from vllm.model_executor.layers.fused_moe.dispatch.block.recognise import recognise
from vllm.model_executor.layers.fused_moe.dispatch.block.reference import reference
from vllm.model_executor.layers.fused_moe.dispatch.block.source import Source
from vllm.model_executor.layers.fused_moe.dispatch.block.tiling import (
    CAPACITIES,
    capacity_for,
    choices,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.trial import Trial
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.overlay import store
from vllm.overlay.device import Device
from vllm.overlay.paths.moe_dispatch import CALIBRATE, PATH
from vllm.overlay.reasons import Reason, refuse_if
from vllm.overlay.timing import MIN_SPEEDUP, Calls
from vllm.overlay.tunable import (
    LOSES,
    STOCK_ERROR,
    WINS,
    Outputs,
    Speedups,
    Tunable,
    by_kind,
    checked,
    errors,
    failures,
    winning_run,
)

_CALLS, _TOKENS = 8, 6
# vLLM's default capture sizes, as far as the kernels go.
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64)


def find_blocks(
    runners: list[MoERunner], device: Device, drafts: int = 0
) -> list["Blocks"]:
    """They take every size, and no runner calls them yet."""

    def block_of(runner: MoERunner) -> tuple[Kind, MoEBlock]:
        parts, left = recognise(runner)
        for part, because in left.items():
            PATH.report(f"the block leaves the {part} to vLLM", because, of=parts.kind)
        return parts.kind, MoEBlock(runner, parts, device)

    return [Blocks(each, drafts) for each in by_kind(PATH, runners, block_of).values()]


class Blocks(Tunable):
    kind: Kind
    sizes: tuple[int, ...] = _SIZES
    route, needs_every_rank = "block", True

    def __init__(self, blocks: list[MoEBlock], drafts: int = 0) -> None:
        # One request's step matters most, and may lie between a win and a loss.
        self.sizes = tuple(sorted({*_SIZES, min(1 + drafts, _SIZES[-1])}))
        self.kind, self.first = blocks[0].kind, blocks[0]
        self.candidates = choices(self.first.device)
        self.blocks = {each.runner.layer_name: each for each in blocks}
        runners = [each.runner for each in blocks]
        self.layout = lambda: [n.block.layout() for n in runners if n.block is not None]

    def kernels(self) -> list[Source]:
        every = itertools.product(CAPACITIES, [self.first.device], self.candidates)
        return list(dict.fromkeys(source_for(self.kind, *each) for each in every))

    def backend(self) -> str:
        kernel = self.first.runner.routed_experts.quant_method.moe_kernel
        return type(kernel.fused_experts).__name__

    def table_key(self) -> table.BlockKey:
        ranks = self.first.runner.moe_config.ep_size
        return table.BlockKey(self.kind.format, self.kind.shape, ranks)

    def planned(self) -> Speedups | None:
        sizes = EVERY_SIZE
        if envs.VLLM_OVERLAY_MOE_BACKEND != "block":
            if not (
                entry := table.find_block(self.first.device.name, self.table_key())
            ):
                return None
            if others := entry.other_versions():
                advice = "To measure again, run `vllm-overlay calibrate`"
                PATH.note(f"its table entry is from {others}. {advice}", self.kind)
            sizes = range(entry.sizes.start, min(entry.sizes.stop, EVERY_SIZE.stop))
        edges = sorted({*self.sizes, *sizes[:1], *sizes[-1:]})
        count = len(self.candidates)
        # A table has only the sizes. Timings that `calibrate` kept rank the tilings.
        timed = (count > 1 and store.load(PATH, self)) or {}
        wins = {m: [MIN_SPEEDUP + n for n in own] for m, own in timed.items()}
        return {
            m: wins.get(m, [WINS] * count) if m in sizes else [LOSES] * count
            for m in edges
        }

    def untimed(self) -> None:
        name = CALIBRATE.name
        reason = f"it is not calibrated for {self.first.device.name}, and {name} is 0"
        refuse_if(CALIBRATE.read() == "0", Reason(reason, f"Unset {name}."))

    def outputs(self) -> Iterator[Outputs]:
        """A token may fail: the router's rounding can give it another expert."""
        trial = Trial.audible(self.first, CAPACITIES[-1])
        fp32 = reference(trial[:_TOKENS])

        def fused(capacity: int, choice: int) -> torch.Tensor:
            calls = (trial[n : n + capacity] for n in range(0, _TOKENS, capacity))
            return torch.cat([each.fused(choice) for each in calls], 1)[:, :_TOKENS]

        every = itertools.product(checked(EVERY_SIZE, CAPACITIES), self.candidates)
        yield Outputs(
            fp32, trial[:_TOKENS].unfused(), itertools.starmap(fused, every), 1
        )
        if source_for(self.kind, 1, self.first.device).normalizes:
            yield from (self._after_norm(trial[:1], each) for each in self.candidates)

    def _after_norm(self, trial: Trial, choice: int) -> Outputs:
        """The norm's two outputs, and then the block's, against the same unfused."""
        expected = trial.after_norm(False, choice)
        return Outputs(expected, expected, [trial.after_norm(True, choice)])

    def members(self) -> list[str]:
        return list(self.blocks)

    def why_not_member(self, member: str) -> str | None:
        """A coarse check, which is quick enough for every layer."""
        trial = Trial.audible(self.blocks[member], _TOKENS)
        ours = trial.fused().clone()
        differs = failures(errors(trial.unfused(), ours), STOCK_ERROR) > _TOKENS // 2
        return "vLLM's kernels give something else" if differs else None

    def trials(self, size: int) -> list[Trial]:
        """They go through the layers, as a step does."""
        layers = itertools.islice(itertools.cycle(self.blocks.values()), _CALLS)
        return [Trial.make(block, size, seed) for seed, block in enumerate(layers)]

    def arms(self, size: int) -> list[Calls]:
        trials = self.trials(size)
        ours = ([each.call(True, n) for each in trials] for n in self.candidates)
        return [[each.call(False) for each in trials], *ours]

    def overlaps(self, size: int) -> bool:
        return size <= 8

    def attach(self, member: str, speedups: Speedups | None) -> str | None:
        block, speedups = self.blocks[member], speedups or {}
        block.choices = {each: self._best(speedups, each) for each in CAPACITIES}
        block.sizes = sizes = winning_run(
            {m: own[block.choices[capacity_for(m)]] for m, own in speedups.items()}
        )
        block.runner.block = block if sizes else None
        return f"fused block from M={sizes[0]} to M={sizes[-1]}" if sizes else None

    def _best(self, speedups: Speedups, capacity: int) -> int:
        """Over the timed sizes that share those kernels."""
        own = [m for m in self.sizes if m in speedups and capacity_for(m) == capacity]
        return max(self.candidates, key=lambda n: sum(speedups[m][n] for m in own))
