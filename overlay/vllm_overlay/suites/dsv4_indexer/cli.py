# SPDX-License-Identifier: Apache-2.0
"""The commands of this suite."""

from vllm_overlay.harness.arguments import Commands, plot_option, positive
from vllm_overlay.suites.dsv4_indexer.models import DEFAULT, INDEXERS


def add_commands(commands: Commands, benchmarks: Commands) -> None:
    bench = benchmarks.add(
        "indexer", f"{__package__}.bench:bench", "the sparse attention indexer"
    )
    bench.add_argument(
        "--model",
        dest="models",
        nargs="+",
        choices=INDEXERS,
        help=f"default: {DEFAULT}",
    )
    bench.add_argument(
        "--batch",
        dest="batches",
        nargs="+",
        type=_batch,
        metavar="REQUESTSxROWS",
        help="default: 1x1 1x6 8x6 32x1",
    )
    bench.add_argument("--tokens", nargs="+", type=positive, help="context lengths")
    plot_option(bench, "draw time per key")
    benchmarks.add(
        "indexer-step", f"{__package__}.whole_step:bench", "GLM-5's decode step"
    )


def _batch(text: str) -> tuple[int, int]:
    requests, times, rows = text.lower().partition("x")
    return positive(requests), positive(rows) if times else 1
