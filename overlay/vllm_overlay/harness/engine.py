# SPDX-License-Identifier: Apache-2.0
"""A `vllm.LLM` in a process of its own, so that stock and overlay can both be up."""

import multiprocessing
import os
import pkgutil
import signal
import sys
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from vllm_overlay.core import launch
from vllm_overlay.core.errors import OverlayError

_TIMEOUT_SECONDS = 1800
_probe: Any = None


class Engine:
    """Starts at once. `send` runs a method of the probe there."""

    # "MODULE:CLASS". The class takes the model and the options, and starts the `LLM`.
    probe: str

    def __init__(
        self, model: Path, log: Path, variables: dict[str, str], **options: Any
    ) -> None:
        self.log = log
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(os.getpid)
        environment = launch.environment(
            VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", **variables
        )
        self._started = self._pool.submit(
            _start, self.probe, model, log, environment, options
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(Exception):
            os.kill(self._pid.result(), signal.SIGKILL)
        self._pool.shutdown(cancel_futures=True)

    def __call__(self, method: str, *arguments: Any) -> Any:
        return self.wait(self.send(method, *arguments))

    def send(self, method: str, *arguments: Any) -> Future[Any]:
        return self._pool.submit(_call, method, arguments)

    def wait(self, answer: Future[Any]) -> Any:
        try:
            self._started.result(_TIMEOUT_SECONDS)
            return answer.result(_TIMEOUT_SECONDS)
        except Exception as error:
            end = "\n".join(self.log.read_text(errors="replace").splitlines()[-20:])
            raise OverlayError(
                f"the {self.log.stem} engine failed: {error.__cause__ or repr(error)}\n"
                f"Its log ends:\n{end}"
            ) from error


def _start(
    probe: str,
    model: Path,
    log: Path,
    environment: dict[str, str],
    options: dict[str, Any],
) -> None:
    global _probe
    with log.open("wb") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    os.environ.clear()
    os.environ.update(environment)
    sys.path += environment["PYTHONPATH"].split(os.pathsep)
    launch.enable()
    _probe = pkgutil.resolve_name(probe)(model, options)


def _call(method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_probe, method)(*arguments)
