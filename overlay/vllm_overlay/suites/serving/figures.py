# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.core.output import format_table
from vllm_overlay.harness.gains import SERVED, Gain, gain_of
from vllm_overlay.harness.models import expert_shape
from vllm_overlay.harness.plots import png
from vllm_overlay.harness.results import Row, pair, select
from vllm_overlay.harness.server import ARMS
from vllm_overlay.harness.tables import card, for_each_run, newest_run

# Of the experts, where they are not block FP8.
_FORMATS = {
    "qwen3-30b-int4": "int4",
    "qwen3-30b-bf16": "bf16",
    "gpt-oss-20b": "mxfp4",
    "v4-flash": "mxfp4",
}


def _first_token(row: Row) -> str:
    """With half of the wider interquartile range, where there were enough rounds."""
    arms = [row.details[arm] for arm in ARMS]
    stock, overlay = (each["first_token_us"] / 1000 for each in arms)
    spread = max(each.get("first_token_spread_us", 0) for each in arms) / 2000
    return pair(stock, overlay, 0) + (f" ± {spread:.0f}" if spread else "")


def _serve(rows: list[Row]) -> str:
    def line(row: Row) -> tuple[object, ...]:
        stock, overlay = row.details["stock"], row.details["overlay"]
        return (
            *row.case.values(),
            pair(stock["tokens_per_second"], overlay["tokens_per_second"]),
            pair(row.stock_us / 1000, row.overlay_us / 1000, 2),
            _first_token(row),
        )

    header = "model", "batch", "tokens a second", "ms a token", "first token, ms"
    return format_table(header, map(line, rows))


def _rates(rows: list[Row], batch: int = 1) -> dict[str, list[float]]:
    """Each model's tokens a second in the newest run, stock's first."""
    return {
        str(row.case["model"]): [row.details[arm]["tokens_per_second"] for arm in ARMS]
        for row in newest_run(select(rows, "serve", batch=batch))
    }


def _summary(rows: list[Row]) -> str:
    def cell(stock: float, ours: float) -> str:
        return f"{pair(stock, ours, 0)} ({ours / stock:.2f}x)"

    one, many = _rates(rows), _rates(rows, 16)
    lines = ((name, cell(*one[name]), cell(*many[name])) for name in one)
    return format_table(("Model", "1 request", "16 requests"), lines)


def draw(rows: list[Row]) -> bytes:
    """Served tokens a second, stock beside the overlay, as a PNG."""
    from matplotlib.figure import Figure

    rates, run = _rates(rows), newest_run(select(rows, "serve"))
    figure = Figure(figsize=(8.5, 3), dpi=110, layout="constrained")
    axes = figure.subplots()
    for n, (arm, colour) in enumerate(zip(ARMS, ("silver", "C0"), strict=True)):
        places = [place + 0.4 * n - 0.2 for place in range(len(rates))]
        heights = [both[n] for both in rates.values()]
        axes.bar_label(
            axes.bar(places, heights, 0.4, color=colour, label=arm), fmt="%.0f"
        )
    axes.set_xticks(range(len(rates)), list(rates), fontsize="small")
    axes.set(ylabel="tokens a second", ymargin=0.2)
    version = run[0].details["vllm"]
    axes.set_title(f"One request on an {card(run)}, vLLM {version}, random weights")
    axes.legend(frameon=False, ncols=2)
    return png(figure)


def _gains(rows: list[Row]) -> list[Gain]:
    def gain(row: Row) -> Gain:
        stock, overlay = (row.details[arm]["tokens_per_second"] for arm in ARMS)
        text = f"{overlay / stock - 1:+.1%} tokens a second at batch 1"
        model = str(row.case["model"])
        like = {"vllm": row.details["vllm"], "format": _FORMATS.get(model, "fp8-block")}
        return gain_of(row, text, model, expert_shape(model), **like)

    return list(map(gain, select(rows, "serve", batch=1)))


TABLES = {
    "serve": for_each_run(_serve, "serve"),
    "served": _summary,
}
PLOTS = {"docs/served.png": draw}
GAINS = {SERVED: _gains}
