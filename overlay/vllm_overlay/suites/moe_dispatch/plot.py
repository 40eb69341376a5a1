# SPDX-License-Identifier: Apache-2.0
"""Draw the crossover of a calibration."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_overlay.harness.plots import check_plot, save_plot
from vllm_overlay.suites.moe_dispatch.crossover import MIN_SPEEDUP, Point

__all__ = ["check_plot", "draw"]


def draw(
    path: Path,
    device: str,
    sweeps: Mapping[str, Sequence[Point]],
    prefills: Mapping[str, Mapping[int, float]] | None = None,
) -> None:
    """Draw, for each shape, the GEMV's points and DeepGEMM's speed-up at each M."""
    from matplotlib.figure import Figure

    panels: dict[str, Mapping[str, Mapping[int, float]]] = {
        title: {
            shape: {point.num_tokens: getattr(point, mode) for point in points}
            for shape, points in sweeps.items()
        }
        for title, mode in (
            ("GEMV in CUDA graphs", "captured"),
            ("GEMV, eager", "eager"),
        )
    }
    if prefills and any(prefills.values()):
        panels["DeepGEMM, eager"] = prefills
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
