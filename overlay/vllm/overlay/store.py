# SPDX-License-Identifier: Apache-2.0
"""Keep the tuner's timings in vLLM's cache, under a digest of all they depend on."""

import functools
import hashlib
import inspect
import json
from importlib.metadata import distributions
from pathlib import Path

import vllm.envs as envs
from vllm.overlay.device import current_device
from vllm.overlay.fast_path import FastPath
from vllm.overlay.files import write_file
from vllm.overlay.timing import are_possible
from vllm.overlay.tunable import Speedups, Tunable

# Stock's kernels come from these.
_PACKAGES = "vllm", "torch", "triton", "flashinfer-python", "humming-kernels"


def file_for(path: FastPath, tunable: Tunable) -> Path:
    sources = {Path(each).parent for each in (__file__, inspect.getfile(type(tunable)))}
    sources.update(each for own in tunable.kernels() for each in own.directories())
    key = (
        *(current_device().name, _versions(), sorted(map(_digest, sources))),
        *(tunable.kind, tunable.backend(), tunable.candidates, tunable.sizes),
    )
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    return Path(envs.VLLM_CACHE_ROOT, "overlay", f"{path.name}-{name}.json")


def load(path: FastPath, tunable: Tunable) -> Speedups | None:
    """None if the file is missing or damaged. It is then measured again."""
    try:
        saved = json.loads(file_for(path, tunable).read_bytes())["speedups"]
        found = {size: list(saved[str(size)]) for size in tunable.sizes}
        count = len(tunable.candidates)
        is_whole = all(len(n) == count and are_possible(n) for n in found.values())
    except (OSError, ValueError, TypeError, LookupError, RecursionError):
        return None
    return found if is_whole else None


def save(path: FastPath, tunable: Tunable, speedups: Speedups) -> Path:
    by_size = {str(size): each for size, each in speedups.items()}
    text = json.dumps({"kind": str(tunable.kind), "speedups": by_size})
    write_file(file := file_for(path, tunable), text.encode())
    return file


@functools.cache
def _versions() -> list[str]:
    return [each.version for name in _PACKAGES for each in distributions(name=name)]


@functools.cache
def _digest(directory: Path) -> str:
    files = sorted([*directory.glob("*.py"), *directory.glob("*.cuh")])
    return hashlib.sha256(b"".join(each.read_bytes() for each in files)).hexdigest()
