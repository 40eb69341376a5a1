# SPDX-License-Identifier: Apache-2.0
"""`vllm-overlay check`: drive each patch through vLLM's entry point, beside stock."""

import importlib
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from multiprocessing.connection import wait
from operator import attrgetter

from vllm_overlay.commands import discovery
from vllm_overlay.core import launch
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import announce, check_only, format_table
from vllm_overlay.core.text import decode
from vllm_overlay.harness.absent.cards import Card, local_card
from vllm_overlay.harness.finding import Finding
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


def check(
    only: list[str] | None = None, as_json: bool = False, quick: bool = False
) -> int:
    patches = current_merge().patches
    if only is not None:
        check_only(only, [patch.name for patch in patches])
        patches = tuple(patch for patch in patches if patch.name in only)
    names = [patch.name for patch in patches if patch.state in ("applied", "upstream")]
    card = _find_card()
    on_gpu = [n for n in names if card and discovery.checks_on(n, card.capability)]
    found = _check_each(names, on_gpu, quick)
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


def _check_each(
    names: list[str], on_gpu: list[str], quick: bool
) -> dict[str, list[Row]]:
    """Those on the GPU come first, since its emulation cannot be undone."""
    # vLLM warns about every library that it cannot load.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.update(OFFLINE)
    logging.disable(logging.WARNING)
    launch.enable()
    found: dict[str, list[Row]] = {}
    running: list[_Running] = []

    def collect(until: int) -> None:
        """In any order, so that a slow check holds up no other."""
        while len(running) > until:
            done = f"{len(found)}/{len(names)} done"
            announce(f"Checking {', '.join(each.patch for each in running)} ({done})")
            ended = wait([each.sentinel for each in running])
            for each in [each for each in running if each.sentinel in ended]:
                found[each.patch] = each.rows()
                running.remove(each)

    at_once = min(_AT_ONCE, len(os.sched_getaffinity(0)))
    others = [name for name in names if name not in on_gpu]
    for device, own in (("cuda", on_gpu), ("cpu", others)):
        if device == "cpu" and own:
            _emulate()
        for name in own:
            collect(until=at_once - 1)
            running.append(_Running(name, device, quick))
    collect(until=0)
    return found


def _emulate() -> None:
    announce("Loading vLLM, to check on the CPU with kernels in Triton's interpreter")
    from vllm_overlay.harness.cpu import emulate_gpu

    emulate_gpu()
    # Most checks need it. If it is broken, each of those reports that.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        importlib.import_module("vllm.v1.worker.gpu.model_runner")


class _Running:
    """A patch's check in a process of its own, so that a crash takes no other row."""

    def __init__(self, patch: str, device: str, quick: bool) -> None:
        self.patch, self._device, self._is_quick = patch, device, quick
        # `rows` closes them.
        self._log, self._rows = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        self._child = _FORK.Process(target=self._write_rows)
        self._child.start()
        self.sentinel = self._child.sentinel

    def rows(self) -> list[Row]:
        self._child.join()
        with self._log, self._rows:
            self._rows.seek(0)
            rows = [Row(**json.loads(line)) for line in self._rows]
            self._log.seek(0)
            lines = decode(self._log.read()).splitlines()[-_LOG_LINES:]
        if status := self._child.exitcode:
            # A report that quotes only the table then has the cause.
            cause = textwrap.shorten(
                " ".join([f"exit status {status}.", *lines[-1:]]), 120
            )
            crash = "it crashed; see above", "", cause, "FAILED"
            rows.append(Row(self.patch, *crash, self._device))
        if failed := [row.check for row in rows if row.result == "FAILED"]:
            verdict = f"{self.patch} FAILED: {'; '.join(failed)}"
            print(*lines, verdict, sep="\n", file=sys.stderr)
        return rows

    def _write_rows(self) -> None:
        for stream in (1, 2):
            os.dup2(self._log.fileno(), stream)
        for found in self._findings():
            cells = found.what, found.stock, found.overlay, _RESULTS[found.passed]
            row = Row(self.patch, *cells, self._device)
            self._rows.write(f"{json.dumps(asdict(row))}\n".encode())
            self._rows.flush()

    def _findings(self) -> Iterator[Finding]:
        if (suite := discovery.module_of(self.patch, "check")) is None:
            yield Finding("it has no check", "", "", None)
            return
        device = self._device
        yield from suite.findings() if device == "cpu" else suite.findings(device)
        if not self._is_quick and hasattr(suite, "slow_findings"):
            yield from suite.slow_findings()
