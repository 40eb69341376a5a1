# SPDX-License-Identifier: Apache-2.0
"""`calibrate MODEL`: have vLLM build its first layers, and tune every fast path."""

import tempfile
from pathlib import Path
from typing import Any

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import format_table
from vllm_overlay.harness import engine
from vllm_overlay.harness.model_files import stage
from vllm_overlay.suites.moe_dispatch.model_config import model_shape


class Engine(engine.Engine):
    probe = f"{__package__}.layers_probe:Probe"


def calibrate_model(
    model: str, ranks: int, options: dict[str, Any]
) -> list[tuple[int, ...]]:
    """Return the shapes that the GEMV can run, which are yet to be measured."""
    print(f"Building the first layers of {model}.", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        work = Path(directory)
        staged = stage(model, work / "model")
        with Engine(staged, work / "model.log", {}, ranks=ranks, **options) as running:
            try:
                layers = running("layers")
            except OverlayError as error:
                cause = (
                    str(error).partition("\nIts log")[0].strip('"\n').splitlines()[-1]
                )
                print(f"vLLM cannot build it ({cause}), so its config has to do.")
                return [model_shape(model, ranks)]
            if layers:
                print(describe(layers), flush=True)
            print("\n".join(running("calibrate")))
    return [layer["shape"] for layer in layers if layer["no_gemv"] is None]


def describe(layers: list[dict[str, Any]]) -> str:
    def line(layer: dict[str, Any]) -> tuple[str, ...]:
        reasons = layer["no_block"], layer["no_gemv"]
        return (
            ",".join(map(str, layer["shape"])),
            layer["format"],
            layer["backend"],
            *(f"no: {reason}" if reason else "yes" for reason in reasons),
        )

    header = ("experts,N,K,top-k", "format", "vLLM's backend", "fused block", "GEMV")
    return format_table(header, map(line, layers))
