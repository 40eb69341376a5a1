# SPDX-License-Identifier: Apache-2.0
"""`vllm-overlay check`: drive each patch through vLLM's entry point, beside stock."""

import importlib
import itertools
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from operator import attrgetter

from vllm_overlay.commands import discovery
from vllm_overlay.core import launch
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import announce, check_only, format_table
from vllm_overlay.core.text import decode
from vllm_overlay.harness.absent.cards import Card, local_card
from vllm_overlay.harness.offline import OFFLINE

_RESULTS = {True: "ok", False: "FAILED", None: "skipped"}
_COLUMNS = ("patch", "check", "stock", "overlay", "result")
_LOG_LINES = 30
# Each check on a GPU imports vLLM anew, and has a CUDA context.
_AT_ONCE = 4
_FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Row:
    patch: str
    check: str
    stock: str = ""
    overlay: str = ""
    result: str = "skipped"
    device: str = "cpu"


def check(only: list[str] | None = None, as_json: bool = False) -> int:
    patches = current_merge().patches
    if only is not None:
        check_only(only, [patch.name for patch in patches])
        patches = tuple(patch for patch in patches if patch.name in only)
    names = [patch.name for patch in patches if patch.state in ("applied", "upstream")]
    card = _find_card()
    on_gpu = [n for n in names if card and card.capability in discovery.checks_on(n)]
    found = _check_each(names, on_gpu)
    rows = [
        row
        for patch in patches
        for row in found.get(patch.name, [Row(patch.name, patch.reason)])
    ]
    ok, failed, skipped = (
        sum(row.result == result for row in rows) for result in _RESULTS.values()
    )
    if as_json:
        checks = list(map(asdict, rows))
        print(json.dumps({"passed": not failed, "checks": checks}, indent=2))
    else:
        print(format_table(_COLUMNS, map(attrgetter(*_COLUMNS), rows)))
        if card and on_gpu:
            print(f"\nOn {card.name}: {', '.join(on_gpu)}. The rest ran on the CPU.")
        verdict = "FAIL" if failed else "PASS"
        print(f"\n{verdict}: {ok} ok, {failed} failed, {skipped} skipped.")
    return bool(failed)


def _find_card() -> Card | None:
    """In another process, since a fork of one that has asked CUDA cannot use it."""
    with _FORK.Pool(1) as pool:
        card = pool.apply(local_card)
    return None if card is None or card.amd_architecture else card


def _check_each(names: list[str], on_gpu: list[str]) -> dict[str, list[Row]]:
    """Those on the GPU come first, since its emulation cannot be undone."""
    # vLLM warns about every library that it cannot load.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.update(OFFLINE)
    logging.disable(logging.WARNING)
    launch.enable()
    found, numbers = {}, itertools.count(1)
    at_once = min(_AT_ONCE, len(os.sched_getaffinity(0)))
    others = [name for name in names if name not in on_gpu]
    for device, own in (("cuda", on_gpu), ("cpu", others)):
        if device == "cpu" and own:
            _emulate()
        running: dict[str, Iterator[Row]] = {}
        for name in own:
            if len(running) == at_once:
                oldest = next(iter(running))
                found[oldest] = list(running.pop(oldest))
            announce(f"Checking {name} ({next(numbers)}/{len(names)})")
            running[name] = _start(name, device)
        found |= {name: list(rows) for name, rows in running.items()}
    return found


def _emulate() -> None:
    announce("Loading vLLM, to check on the CPU with kernels in Triton's interpreter")
    from vllm_overlay.harness.cpu import emulate_gpu

    emulate_gpu()
    # Most checks need it. If it is broken, each of those reports that.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        importlib.import_module("vllm.v1.worker.gpu.model_runner")


def _start(patch: str, device: str) -> Iterator[Row]:
    """In a process of its own, so that a crash takes no other row with it."""
    receiver, sender = _FORK.Pipe(duplex=False)
    log = tempfile.TemporaryFile()  # noqa: SIM115 (`rows` closes it)
    child = _FORK.Process(target=_send_rows, args=(patch, device, sender, log.fileno()))
    child.start()
    sender.close()

    def rows() -> Iterator[Row]:
        failed = False
        with suppress(EOFError):
            while row := receiver.recv():
                failed |= row.result == "FAILED"
                yield row
        child.join()
        if child.exitcode:
            crash = f"exit status {child.exitcode}"
            yield Row(patch, "it crashed; see above", "", crash, "FAILED", device)
        with log:
            if failed or child.exitcode:
                log.seek(0)
                lines = decode(log.read()).splitlines()[-_LOG_LINES:]
                print(*lines, sep="\n", file=sys.stderr)

    return rows()


def _send_rows(patch: str, device: str, sender: Connection, log: int) -> None:
    for stream in (1, 2):
        os.dup2(log, stream)
    if (suite := discovery.module_of(patch, "check")) is None:
        sender.send(Row(patch, "it has no check"))
        return
    for found in suite.findings() if device == "cpu" else suite.findings(device):
        result = _RESULTS[found.passed]
        sender.send(Row(patch, found.what, found.stock, found.overlay, result, device))
