# SPDX-License-Identifier: Apache-2.0
"""`vllm-overlay check`: drive each patch through vLLM's entry point, beside stock."""

import importlib
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from multiprocessing.connection import Connection

from vllm_overlay.commands import discovery
from vllm_overlay.core import launch
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import announce, check_only, format_table
from vllm_overlay.core.text import decode

_RESULTS = {True: "ok", False: "FAILED", None: "skipped"}
_LOG_LINES = 30


@dataclass(frozen=True)
class Row:
    patch: str
    check: str
    stock: str = ""
    overlay: str = ""
    result: str = "skipped"


def check(only: list[str] | None = None, as_json: bool = False) -> int:
    patches = current_merge().patches
    if only is not None:
        check_only(only, [patch.name for patch in patches])
        patches = tuple(patch for patch in patches if patch.name in only)
    _prepare()
    rows: list[Row] = []
    for number, patch in enumerate(patches, 1):
        if patch.state in ("applied", "upstream"):
            announce(f"Checking {patch.name} ({number}/{len(patches)})")
            rows += _rows_of(patch.name)
        else:
            rows.append(Row(patch.name, patch.reason))
    ok, failed, skipped = (
        sum(row.result == result for row in rows) for result in _RESULTS.values()
    )
    if as_json:
        checks = list(map(asdict, rows))
        print(json.dumps({"passed": not failed, "checks": checks}, indent=2))
    else:
        print(format_table(list(Row.__annotations__), map(astuple, rows)))
        verdict = "FAIL" if failed else "PASS"
        print(f"\n{verdict}: {ok} ok, {failed} failed, {skipped} skipped.")
    return bool(failed)


def _prepare() -> None:
    announce("Loading vLLM, to check on the CPU with kernels in Triton's interpreter")
    # On a CPU, vLLM warns about every GPU library that it cannot load.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    logging.disable(logging.WARNING)
    from vllm_overlay.harness.cpu import emulate_gpu

    emulate_gpu()
    launch.enable()
    # Most checks need it. If it is broken, each of those reports that.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        importlib.import_module("vllm.v1.worker.gpu.model_runner")


def _rows_of(patch: str) -> Iterator[Row]:
    """From a process of their own, so that a crash takes no other row with it."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryFile() as log:
        child = context.Process(target=_send_rows, args=(patch, sender, log.fileno()))
        child.start()
        sender.close()
        failed = False
        with suppress(EOFError):
            while row := receiver.recv():
                failed |= row.result == "FAILED"
                yield row
        child.join()
        if child.exitcode:
            crash = f"exit status {child.exitcode}"
            yield Row(patch, "it crashed; see above", "", crash, "FAILED")
        if failed or child.exitcode:
            log.seek(0)
            print(
                *decode(log.read()).splitlines()[-_LOG_LINES:],
                sep="\n",
                file=sys.stderr,
            )


def _send_rows(patch: str, sender: Connection, log: int) -> None:
    for stream in (1, 2):
        os.dup2(log, stream)
    if (suite := discovery.module_of(patch, "check")) is None:
        sender.send(Row(patch, "it has no check"))
        return
    for found in suite.findings():
        result = _RESULTS[found.passed]
        sender.send(Row(patch, found.what, found.stock, found.overlay, result))
