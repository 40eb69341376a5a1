# SPDX-License-Identifier: Apache-2.0
"""Draw the crossover of a calibration."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_overlay.harness.plots import save_plot
from vllm_overlay.suites.moe_dispatch.sizes import MIN_SPEEDUP

_TITLES = "GEMV in CUDA graphs", "GEMV, eager", "DeepGEMM, eager"


def draw(
    path: Path, device: str, sweeps: Mapping[str, Sequence[Mapping[int, float]]]
) -> None:
    """Each shape has a curve for each of `_TITLES`."""
    from matplotlib.figure import Figure

    panels = {
        title: {shape: curves[n] for shape, curves in sweeps.items()}
        for n, title in enumerate(_TITLES)
        if any(curves[n] for curves in sweeps.values())
    }
    figure = Figure(figsize=(4.5 * len(panels), 4), layout="constrained")
    figure.suptitle(f"Speed-up over stock on the worst route, {device}")
    for axes, title in zip(figure.subplots(1, len(panels)), panels, strict=True):
        for shape, speedups in panels[title].items():
            axes.plot(list(speedups), list(speedups.values()), ".-", label=shape)
        axes.axhline(MIN_SPEEDUP, color="grey", linestyle="--", label="threshold")
        axes.set(title=title, xlabel="M, tokens in a call", ylabel="speed-up")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    figure.axes[0].legend(fontsize="small")
    save_plot(figure, path)
