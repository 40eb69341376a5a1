# SPDX-License-Identifier: Apache-2.0
"""Launch each kernel in another process first, on copies of its tensors.

A fault or a hang ends a process's use of the GPU for good. So where the kernels have
never run, another process takes that risk, and the engine can go on with stock's.
"""

import functools
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from vllm.overlay.reasons import Unsupported

COMMAND = (sys.executable, "-m", __name__)
# To import vLLM, and for a launch with its copies.
START_SECONDS, LAUNCH_SECONDS = 180, 30
# What is this large holds weights or keys, so a stale copy of it does no harm.
_KEPT_BYTES = 1 << 20
# A storage's address and size.
_Span = tuple[int, int]


class Rehearsal:
    """Its process starts with the first launch, and again after a failure."""

    def __init__(self) -> None:
        self.is_on = False
        self._process: subprocess.Popen[bytes] | None = None
        self._tensors: list[torch.Tensor] = []
        self._kept: set[_Span] = set()

    @contextmanager
    def of_each_launch(self) -> Iterator[None]:
        """No graph may be captured meanwhile."""
        self.is_on = True
        try:
            yield
        finally:
            self.is_on, self._tensors = False, []

    def note(self, arguments: dict[str, Any]) -> None:
        """What the next launches point at."""
        if self.is_on:
            self._tensors = list(filter(torch.is_tensor, tree_leaves(arguments)))

    def launch(self, recipe: tuple[Any, ...], name: str, *launch: Any) -> None:
        """Raises `Unsupported` unless the kernel runs to its end."""
        if self._process is None:
            self._start()
        # None stands for the copy that the other process has kept.
        memory: dict[_Span, np.ndarray | None] = {}
        for tensor in self._tensors:
            storage = tensor.untyped_storage()
            if (span := (storage.data_ptr(), storage.nbytes())) not in memory:
                whole = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
                memory[span] = None if span in self._kept else whole.cpu().numpy()
        self._kept = {span for span in memory if span[1] >= _KEPT_BYTES}
        with suppress(ConnectionError):  # The wait reports that.
            self._pipe.send((recipe, self._tensors[0].device, memory, name, *launch))
        self._wait(name, LAUNCH_SECONDS)

    def close(self) -> None:
        """This frees its memory on the GPU."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._pipe.close()
        self._process, self._kept = None, set()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            number = theirs.fileno()
            self._process = subprocess.Popen([*COMMAND, str(number)], pass_fds=[number])
        self._wait("the start of a process", START_SECONDS)

    def _wait(self, what: str, seconds: float) -> None:
        try:
            has_answer = self._pipe.poll(seconds)
            failure = self._pipe.recv() if has_answer else f"no end after {seconds} s"
        except (EOFError, ConnectionError):
            failure = "the process died"
        if failure:
            self.close()
            raise Unsupported(
                f"{what} failed in a trial ({failure}). Please report this line, with "
                "the output of `vllm-overlay try-gpu`"
            )


REHEARSAL = Rehearsal()


class Rehearsed(NamedTuple):
    """A `Program` whose launches wait for their rehearsal."""

    program: Any
    # What it was made from.
    recipe: tuple[Any, ...]

    def load(self, name: str, shared_bytes: int = 0) -> Any:
        return self.program.load(name, shared_bytes)

    def launch(
        self,
        name: str,
        grid: tuple[int, int],
        threads: int,
        words: np.ndarray,
        shared_bytes: int = 0,
        early: Iterable[torch.Tensor | None] = (),
        instead_of: object = None,
    ) -> None:
        REHEARSAL.launch(self.recipe, name, grid, threads, words, shared_bytes)
        self.program.launch(name, grid, threads, words, shared_bytes, early)


def serve(build: Callable[..., Any]) -> None:
    """The other process. `build` makes a program from its recipe."""
    pipe = Connection(int(sys.argv[1]))
    try:
        _launch_each(pipe, functools.cache(build))
    except EOFError:  # The engine has gone.
        pass
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}".partition("\n")[0])


def _launch_each(pipe: Connection, build: Callable[..., Any]) -> None:
    copies: dict[_Span, torch.Tensor] = {}
    while True:
        pipe.send(None)
        recipe, device, memory, name, grid, threads, words, shared = pipe.recv()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        copies = {span: copies[span] for span, data in memory.items() if data is None}
        moved = words.copy()
        for (first, size), data in memory.items():
            if data is not None:
                copies[first, size] = torch.from_numpy(data).to(device, copy=True)
            is_inside = (first <= words) & (words < first + size)
            moved[is_inside] = words[is_inside] - first + copies[first, size].data_ptr()
        build(*recipe).launch(name, grid, threads, moved, shared, copies.values())
        if device.type == "cuda":
            torch.cuda.synchronize()


if __name__ == "__main__":
    from vllm.model_executor.kernels.jit.nvrtc import Program

    serve(Program)
