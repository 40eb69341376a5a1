# SPDX-License-Identifier: Apache-2.0
"""Compile, check and time a fast path's candidates, and agree on them among ranks."""

import gc
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import torch

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.overlay import store, timing
from vllm.overlay.device import Device, current_device
from vllm.overlay.fast_path import FastPath
from vllm.overlay.paths import uncounted
from vllm.overlay.ranks import of_all_ranks
from vllm.overlay.reasons import Unsupported, failure, predicate, refuse_for
from vllm.overlay.rehearsal import REHEARSAL
from vllm.overlay.tunable import LOSES, Speedups, Tunable, is_on_trial, winner

# The module holds the model and its drafter. It raises `Unsupported` if the engine
# rules the fast path out.
Offer = Callable[[VllmConfig, torch.nn.Module, Device], Sequence[Tunable]]
# One rank's, by member. None means that it has to run stock.
Results = dict[Hashable, Speedups | None]
_ROUNDS = 9
# What a kernel gains in a step over its time alone, since it fetches weights while the
# small kernel before it runs. gpt-oss's QKV projection, a tie alone, gains 2 µs.
_HEAD_START_US = 1.5


def tune(
    path: FastPath, offer: Offer, config: VllmConfig, model: torch.nn.Module
) -> Callable[[], object] | None:
    """All ranks call this. All or none get a function that describes the layouts."""
    tunables = offered(path, offer, config, model)
    own: Results = {}
    if tunables:
        with _outside_memory_peak(), trying(config), closing(REHEARSAL):
            for tunable in tunables:
                own |= _results(path, tunable)
        torch.cuda.empty_cache()
    layouts = [each.layout for each in tunables or () if each.layout]
    answers = of_all_ranks((None if tunables is None else own, bool(layouts)))
    # Ranks that rounded a replicated layer differently could choose different experts.
    ranks = [results for results, _ in answers]
    for tunable in tunables or ():
        for member in tunable.members():
            agreed = _agree(tunable, member, ranks)
            if agreed is None and own[member] is not None:
                _decline(path, tunable, "another rank does not run it")
            attach(path, tunable, member, agreed)
    is_guarded = any(has_layouts for _, has_layouts in answers)
    return (lambda: [each() for each in layouts]) if is_guarded else None


def offered(
    path: FastPath, offer: Offer, config: VllmConfig, model: torch.nn.Module
) -> Sequence[Tunable] | None:
    try:
        return offer(config, model, current_device())
    except Exception as error:
        reason = failure("it cannot read the model", error)
        path.report(path.otherwise, reason, warn=not isinstance(error, Unsupported))
        return None


def attach(
    path: FastPath, tunable: Tunable, member: Hashable, speedups: Speedups | None
) -> None:
    choice = tunable.attach(member, speedups)
    if choice and tunable.route:
        path.report(choice, of=tunable.kind, route=tunable.route)
    elif speedups and tunable.route:
        _decline(path, tunable, f"it gains nothing on {current_device().name}")


def known(path: FastPath, tunable: Tunable) -> Speedups | None:
    """None if it has to be timed. Raises `Unsupported` if it may not be."""
    if (planned := tunable.planned()) is not None:
        return planned
    return store.load(path, tunable) or tunable.untimed()


def check(tunable: Tunable) -> None:
    """Raises `Unsupported` if a candidate is wrong."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernels: kernels.program(), tunable.kernels()))
    refuse_for(predicate(tunable.checks)())


def microseconds(tunable: Tunable, size: Any, watch: timing.Stopwatch) -> list[float]:
    """Stock's and each candidate's, in their fastest rounds."""
    overhead, is_eager = tunable.overhead(size), tunable.is_eager(size)
    arms = [*[overhead] * bool(overhead), *tunable.arms(size)]
    return watch.fastest(
        lambda: timing.sample(arms, _ROUNDS, is_eager), bool(overhead), is_eager
    )


def measure(tunable: Tunable, watch: timing.Stopwatch) -> Speedups:
    speedups = {}
    for size in tunable.sizes:
        stock, *ours = times = microseconds(tunable, size, watch)
        is_timed = timing.are_possible(times)
        if tunable.overlaps(size) and current_device().is_hopper:
            stock += _HEAD_START_US
        speedups[size] = [stock / each if is_timed else LOSES for each in ours]
    return speedups


@contextmanager
def trying(config: VllmConfig) -> Iterator[None]:
    """What a layer needs outside a model's forward. These calls are not counted."""
    with (
        uncounted(),
        torch.inference_mode(),
        set_current_vllm_config(config),
        set_forward_context(None, config),
    ):
        yield


def _results(path: FastPath, tunable: Tunable) -> Results:
    results: Results = dict.fromkeys(tunable.members())
    try:
        speedups = known(path, tunable)
    except Unsupported as refusal:
        _decline(path, tunable, refusal.reason)
        return results
    if speedups and all(winner(each) is None for each in speedups.values()):
        return dict.fromkeys(results, speedups)
    with _declining(path, tunable, tunable.kind):
        is_new = is_on_trial() and not store.load(path, tunable)
        with REHEARSAL.of_each_launch() if is_new else nullcontext():
            check(tunable)
        speedups = _calibrate(path, tunable) if speedups is None else speedups
        for member in results:
            with _declining(path, tunable, member):
                refuse_for(tunable.why_not_member(member))
                results[member] = speedups
    return results


def _calibrate(path: FastPath, tunable: Tunable) -> Speedups:
    start, watch = time.perf_counter(), timing.Stopwatch()
    speedups = measure(tunable, watch)
    outcome = f"not saved ({timing.DISTURBED})"
    try:
        if not watch.is_disturbed:
            outcome = f"saved in {store.save(path, tunable, speedups)}"
    except OSError as error:
        outcome = f"not saved ({error}). Set VLLM_CACHE_ROOT to keep it"
    seconds = time.perf_counter() - start
    path.note(f"calibrated in {seconds:.1f} s, and {outcome}", tunable.kind)
    return speedups


def _agree(
    tunable: Tunable, member: Hashable, ranks: list[Results | None]
) -> Speedups | None:
    """Each candidate's least speed-up. It loses at a size that some rank lacks."""
    absent: Results = {member: None}
    found = [
        (absent if rank is None else rank).get(member)
        for rank in ranks
        if rank is None or member in rank or tunable.needs_every_rank
    ]
    if len(each := [own for own in found if own is not None]) < len(found):
        return None
    lost = [LOSES] * len(tunable.candidates)
    return {
        size: [min(n) for n in zip(*(own.get(size, lost) for own in each), strict=True)]
        for size in sorted({size for own in each for size in own})
    }


def _decline(path: FastPath, tunable: Tunable, reason: str) -> None:
    path.report(tunable.otherwise or path.otherwise, reason, of=tunable.kind)


@contextmanager
def _declining(path: FastPath, tunable: Tunable, subject: object) -> Iterator[None]:
    """Such as for too little free memory, or no NVRTC. Stock works all the same."""
    try:
        yield
    except Exception as error:
        reason = failure("its trial failed", error)
        path.report(tunable.otherwise or path.otherwise, reason, subject, warn=True)


@contextmanager
def _outside_memory_peak() -> Iterator[None]:
    """Or vLLM would withhold a trial's scratch memory from the KV cache for good."""
    try:
        from vllm.utils.mem_utils import active_peak_tracker

        tracker = active_peak_tracker.get()
    except ImportError:  # An older release sizes the cache before any trial.
        tracker = None
    before = tracker.allocated_peak() if tracker else 0
    yield
    if tracker:
        gc.collect()
        tracker.exclude_since(before)
