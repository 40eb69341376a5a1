# SPDX-License-Identifier: Apache-2.0
"""What `scripts/serve.sh [MODEL] [vllm options]` runs."""

import os
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path

from vllm_overlay import __version__
from vllm_overlay.commands import cli
from vllm_overlay.core import launch
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.settings import Settings
from vllm_overlay.harness.gpu import gpu_name

MODEL_NAME = "random-moe"
_SMALL = (
    "--max-num-seqs=8",
    "--kv-cache-memory-bytes=256M",
    "--gpu-memory-utilization=0.1",
)
_USAGE = f"""usage: scripts/serve.sh [MODEL] [vllm options]

Runs `vllm serve` with the overlay on. Without MODEL, it serves a small
random-weight model, {MODEL_NAME}, on 127.0.0.1. Without a GPU, it runs
`vllm-overlay check`. `.venv/bin/vllm serve --help` lists the options."""


def serve(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    current_merge()  # Report a broken patch set before anything slow.
    if gpu_name() is None:
        print("No GPU found, so nothing is served. Running `vllm-overlay check`.")
        return cli.main(["check"])
    if not names_a_model(arguments):
        defaults = ["--served-model-name", MODEL_NAME, "--host", "127.0.0.1"]
        arguments = [str(_bundled_model()), *defaults, *_SMALL, *arguments]
    # The vLLM that the script has installed, whichever other is on PATH.
    scripts = sysconfig.get_path("scripts")
    os.environ["PATH"] = os.pathsep.join([scripts, *os.get_exec_path()])
    launch.run(["vllm", "serve", *arguments])


def names_a_model(arguments: list[str]) -> bool:
    flags = {argument.partition("=")[0] for argument in arguments}
    positional = bool(arguments) and not arguments[0].startswith("-")
    return positional or bool(flags & {"--model", "--config"})


def _bundled_model() -> Path:
    cache = Settings.from_environment().cache
    model = cache / f"{MODEL_NAME}-{__version__}"
    if not model.exists():
        from vllm_overlay.harness.random_model import write_model

        print(f"Writing a random-weight model (400 MB) to {model}.", flush=True)
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            write_model(Path(scratch, "model"))
            with suppress(OSError):  # Another start got there first.
                Path(scratch, "model").rename(model)
    return model


if __name__ == "__main__":
    sys.exit(cli.report_errors(lambda: serve(sys.argv[1:])))
