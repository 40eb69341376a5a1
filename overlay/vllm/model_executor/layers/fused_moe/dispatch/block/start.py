# SPDX-License-Identifier: Apache-2.0
"""Check and calibrate each kind of MoE layer, and give the layers their blocks."""

import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.model_executor.kernels.gemv.matrix import Unsupported
from vllm.model_executor.layers.fused_moe.dispatch.block import table, timing
from vllm.model_executor.layers.fused_moe.dispatch.block.accuracy import (
    why_not_accurate,
    why_not_like_stock,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.launch import (
    compiled,
    source_for,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.layer import MoEBlock
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import MAX_TOKENS, Kind
from vllm.model_executor.layers.fused_moe.dispatch.block.recognise import recognise
from vllm.model_executor.layers.fused_moe.dispatch.block.tiling import CAPACITIES
from vllm.model_executor.layers.fused_moe.dispatch.block.trial import trying
from vllm.model_executor.layers.fused_moe.dispatch.plan import device_name
from vllm.model_executor.layers.fused_moe.dispatch.table import UNUSABLE
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.overlay.measured import of_all_ranks, outside_memory_peak
from vllm.overlay.paths.moe_dispatch import CALIBRATE, PATH
from vllm.overlay.timing import DISTURBED, Stopwatch

_EVERY_SIZE = range(1, MAX_TOKENS + 1)
_OFF = "no fused block"


def attach_blocks(config: VllmConfig, runners: list[MoERunner]) -> None:
    kinds = find_blocks(runners)
    with outside_memory_peak(), trying(config):
        own = {kind: _sizes(blocks) for kind, blocks in kinds.items()}
        layers = {
            block.runner.layer_name: own[kind] and _checked(block, own[kind])
            for kind, blocks in kinds.items()
            for block in blocks
        }
    agreed = _agree(layers)
    for kind, blocks in kinds.items():
        for block in blocks:
            block.sizes = sizes = agreed[block.runner.layer_name]
            block.runner.block = block if sizes else None
            if sizes:
                report_sizes(kind, sizes)
            elif layers[block.runner.layer_name]:
                PATH.report(_OFF, "another rank does not run it", of=kind)


def find_blocks(runners: list[MoERunner]) -> dict[Kind, list[MoEBlock]]:
    """By kind. They take every size, and no runner calls them yet."""
    kinds = defaultdict(list)
    for runner in runners:
        try:
            parts, left = recognise(runner)
        except Unsupported as reason:
            PATH.report(_OFF, str(reason))
            continue
        # A layer of a form that nobody foresaw must not stop the server.
        except Exception as error:
            failure = f"it cannot read the layer ({type(error).__name__}: {error})"
            PATH.log(f"{PATH.title}: {_OFF}", failure, warn=True)
            continue
        kinds[parts.kind].append(MoEBlock(runner, parts, _EVERY_SIZE))
        for part, because in left.items():
            PATH.report(f"the block leaves the {part} to vLLM", because, of=parts.kind)
    return dict(kinds)


def compile_block(kind: Kind) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(compiled, [source_for(kind, each) for each in CAPACITIES]))


def table_key(block: MoEBlock) -> table.Key:
    return table.Key(
        block.kind.format, block.kind.shape, block.runner.moe_config.ep_size
    )


def recalibrate(
    config: VllmConfig, runners: list[MoERunner]
) -> Iterator[tuple[Kind, dict[int, float] | str]]:
    """Measure and save each kind anew. Give its speed-ups, or why it has none."""
    for kind, blocks in find_blocks(runners).items():
        compile_block(kind)
        stopwatch = Stopwatch()
        with trying(config):
            outcome = why_not_accurate(blocks[0]) or timing.speedups(blocks, stopwatch)
        if stopwatch.is_disturbed:
            outcome = f"{DISTURBED}. Nothing is saved; run this again on an idle GPU"
        if not isinstance(outcome, str):
            sizes = timing.winning_sizes(outcome)
            table.save(device_name(), table_key(blocks[0]), sizes, outcome)
        yield kind, outcome


def planned_sizes(block: MoEBlock) -> range | None:
    """What the settings and the tables give it, or None if it is to be calibrated."""
    if envs.VLLM_OVERLAY_MOE_BACKEND == "block":
        return _EVERY_SIZE
    kind, device = block.kind, device_name()
    if (entry := table.find(device, table_key(block))) is None:
        if CALIBRATE.read() == "1":
            return None
        reason = (
            f"it is not calibrated for {device}, and VLLM_OVERLAY_MOE_CALIBRATE is 0"
        )
        PATH.report(_OFF, reason, of=kind)
        return range(0)
    if others := entry.other_versions():
        advice = "To measure again, run `vllm-overlay calibrate`"
        PATH.report(f"its table entry is from {others}. {advice}", of=kind, on=False)
    if not entry.sizes:
        report_sizes(kind, entry.sizes)
    return entry.sizes


def report_sizes(kind: Kind, sizes: range) -> None:
    if sizes:
        choice = f"fused block from M={sizes[0]} to M={sizes[-1]}"
        PATH.report(choice, of=kind, route="block")
    else:
        PATH.report(_OFF, f"it gains nothing on {device_name()}", of=kind)


def _sizes(blocks: list[MoEBlock]) -> range:
    """The token counts at which the block is right and wins on this rank."""
    kind, sizes = blocks[0].kind, planned_sizes(blocks[0])
    if sizes == range(0):
        return range(0)
    try:
        compile_block(kind)
        if inaccuracy := why_not_accurate(blocks[0]):
            PATH.log(f"{PATH.title} for {kind}: {_OFF}", inaccuracy, warn=True)
            return range(0)
        sizes = sizes or _calibrate(blocks, device_name())
    # Such as too little free memory, or no NVRTC. The layer works without a block.
    except Exception as error:
        failure = f"its trial failed ({type(error).__name__}: {error})"
        PATH.log(f"{PATH.title} for {kind}: {_OFF}", failure, warn=True)
        return range(0)
    if not sizes:
        report_sizes(kind, sizes)
    return sizes


def _checked(block: MoEBlock, sizes: range) -> range:
    """`_sizes` has checked the kernels on one layer. Each other could still differ."""
    try:
        reason = why_not_like_stock(block)
    except Exception as error:
        reason = f"its trial failed ({type(error).__name__}: {error})"
    if reason:
        subject = f"{PATH.title} for {block.runner.layer_name}"
        PATH.log(f"{subject}: {_OFF}", reason, warn=True)
    return range(0) if reason else sizes


def _calibrate(blocks: list[MoEBlock], device: str) -> range:
    start, stopwatch = time.perf_counter(), Stopwatch()
    speedups = timing.speedups(blocks, stopwatch)
    sizes = timing.winning_sizes(speedups)
    outcome = f"not saved ({DISTURBED})"
    try:
        if not stopwatch.is_disturbed:
            path = table.save(device, table_key(blocks[0]), sizes, speedups)
            outcome = f"saved in {path}"
    except UNUSABLE as error:
        outcome = f"not saved ({error}). Set VLLM_OVERLAY_MOE_TABLES to keep it"
    took = f"calibrated in {time.perf_counter() - start:.1f} s"
    PATH.report(f"{took}, and {outcome}", of=blocks[0].kind, on=False)
    return sizes


def _agree(own: dict[str, range]) -> dict[str, range]:
    """Ranks that computed the logits differently could choose different experts."""
    ranks = of_all_ranks(own)
    everywhere = {name: [each.get(name, range(0)) for each in ranks] for name in own}
    return {
        name: range(max(s.start for s in sizes), min(s.stop for s in sizes))
        for name, sizes in everywhere.items()
    }
