# SPDX-License-Identifier: Apache-2.0
"""Keep a calibration in vLLM's cache, under a name made of all that it depends on."""

import hashlib
import json
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import vllm.envs as envs
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layer import Crossover
from vllm.model_executor.kernels.attention.dsa.decode_indexer.measure import Sweep
from vllm.utils.file_utils import atomic_writer


def path_for(sweep: Sweep, device: str) -> Path:
    versions = [version(name) for name in ("vllm", "torch", "triton")]
    digest = hashlib.sha256(repr((sweep, device, versions)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return Path(
        envs.VLLM_CACHE_ROOT, "overlay", f"indexer-{digest.hexdigest()[:16]}.json"
    )


def load(path: Path) -> tuple[Crossover, ...]:
    """Nothing if the file is missing or damaged. It is then measured again."""
    try:
        return tuple(
            Crossover(
                int(each["rows"]),
                int(each["requests"]),
                None if each["keys"] is None else int(each["keys"]),
            )
            for each in json.loads(path.read_bytes())
        )
    except (OSError, ValueError, TypeError, KeyError):
        return ()


def save(path: Path, crossovers: tuple[Crossover, ...]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_writer(path) as file:
        json.dump([asdict(each) for each in crossovers], file, indent=2)
