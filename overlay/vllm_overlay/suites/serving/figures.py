# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from functools import partial

from vllm_overlay.core.output import format_table
from vllm_overlay.harness.gains import SERVED, Gain, gain_of
from vllm_overlay.harness.models import DIMENSIONS, expert_shape, full_config
from vllm_overlay.harness.plots import png
from vllm_overlay.harness.results import Row, pair, select
from vllm_overlay.harness.server import ARMS
from vllm_overlay.harness.tables import card, for_each_run, newest_run
from vllm_overlay.suites.serving.choices import USERS
from vllm_overlay.suites.serving.drafters import DRAFTERS

# Of the experts, where they are not block FP8.
_FORMATS = {
    "qwen3-30b-int4": "int4",
    "qwen3-30b-bf16": "bf16",
    "gpt-oss-20b": "mxfp4",
}


def _serve(rows: list[Row], speculates: bool, batches: tuple[int, ...]) -> str:
    by_batch = [_by_model(rows, speculates, batch) for batch in batches]
    lines = (
        (
            name,
            *(
                _token(each[name]) if name in each else "not measured"
                for each in by_batch
            ),
        )
        for name in by_batch[0]
    )
    return format_table(
        ("Model", *(f"{n} request{'s' * (n > 1)}" for n in batches)), lines
    )


def _serve_sm80(rows: list[Row]) -> str:
    lines = ((row.case["model"], _token(row)) for row in rows)
    return format_table(("model", "ms a token"), lines)


def _requests(rows: list[Row]) -> str:
    def line(row: Row) -> tuple[object, ...]:
        def figure(field: str, scale: float, digits: int) -> str:
            stock, ours = (row.details[arm][field] * scale for arm in ARMS)
            return pair(stock, ours, digits)

        return (
            *row.case.values(),
            figure("requests_per_second", 1, 2),
            *(figure(f"first_token{each}_us", 1e-3, 0) for each in ("", "_p99")),
            *(figure(f"between_tokens{each}_us", 1e-3, 1) for each in ("", "_p99")),
        )

    header = "model", "workload", "users", "requests a second"
    spreads = "first token, ms", "p99", "between tokens, ms", "p99"
    return format_table((*header, *spreads), map(line, sorted(rows, key=_by_load)))


def _request_times(rows: list[Row]) -> str:
    def line(row: Row) -> tuple[object, ...]:
        times = row.details.get("tuned", {}).get("request_us"), row.overlay_us
        others = (
            f"{us / 1e6:.2f} ({row.stock_us / us:.2f}x)" if us else "not measured"
            for us in times
        )
        stock = f"{row.stock_us / 1e6:.2f}"
        return row.case["model"], row.case["users"], stock, *others

    rows = newest_run(select(rows, "requests", workload="chat"))
    by_model = (
        [row for n in USERS for row in select(rows, "requests", model=name, users=n)]
        for name in dict.fromkeys(row.case["model"] for row in rows)
    )
    shown = (row for own in by_model if len(own) == len(USERS) for row in own)
    header = "Model", "Users", "Stock", "Tuned stock", "Overlay"
    return format_table(header, map(line, shown))


def _by_load(row: Row) -> tuple[object, ...]:
    return row.case["users"], row.case["workload"] != "chat"


def _token(row: Row) -> str:
    return f"{pair(row.stock_us / 1000, row.overlay_us / 1000, 2)} ({row.speedup:.2f}x)"


def _by_model(rows: list[Row], speculates: bool, batch: int = 1) -> dict[str, Row]:
    rows = newest_run(select(rows, "serve", batch=batch))
    by_model = {str(row.case["model"]): row for row in rows}
    return {
        name: row for name, row in by_model.items() if (name in DRAFTERS) == speculates
    }


def draw(rows: list[Row]) -> bytes:
    """Decoded tokens a second, stock beside the overlay, as a PNG."""
    from matplotlib.figure import Figure

    rates, run = _by_model(rows, False), newest_run(select(rows, "serve"))
    figure = Figure(figsize=(8.5, 3), dpi=110, layout="constrained")
    axes = figure.subplots()
    for n, (arm, colour) in enumerate(zip(ARMS, ("silver", "C0"), strict=True)):
        places = [place + 0.4 * n - 0.2 for place in range(len(rates))]
        heights = [1e6 / getattr(row, f"{arm}_us") for row in rates.values()]
        axes.bar_label(
            axes.bar(places, heights, 0.4, color=colour, label=arm), fmt="%.0f"
        )
    axes.set_xticks(range(len(rates)), list(rates), fontsize="small")
    axes.set(ylabel="decoded tokens a second", ymargin=0.2)
    version = run[0].details["vllm"]
    axes.set_title(f"One request on an {card(run)}, vLLM {version}, random weights")
    axes.legend(frameon=False, ncols=2)
    return png(figure)


def _gains(rows: list[Row]) -> list[Gain]:
    def gain(row: Row) -> Gain:
        text = f"{row.speedup - 1:+.1%} decoded tokens a second at batch 1"
        model = str(row.case["model"])
        like = {"vllm": row.details["vllm"], "format": _FORMATS.get(model, "fp8-block")}
        like["family"] = full_config(DIMENSIONS[model])["model_type"]
        return gain_of(row, text, model, expert_shape(model), **like)

    # The served v4-flash is cut down, so its gain is not a published model's.
    alone = select(rows, "serve", batch=1)
    return [gain(row) for row in alone if row.case["model"] in DIMENSIONS]


TABLES = {
    "served": partial(_serve, speculates=False, batches=(1, 16)),
    "served-drafts": partial(_serve, speculates=True, batches=(1, 4, 16)),
    "served-sm80": for_each_run(_serve_sm80, "serve-sm80"),
    "requests": for_each_run(_requests, "requests"),
    "request-times": _request_times,
}
PLOTS = {"docs/served.png": draw}
GAINS = {SERVED: _gains}
