# SPDX-License-Identifier: Apache-2.0
"""The commands of this suite."""

from vllm_overlay.harness.arguments import Commands, flag, plot_option, positive
from vllm_overlay.suites.moe_dispatch.block_models import MODELS


def add_commands(commands: Commands, benchmarks: Commands) -> None:
    summary = "measure where each kernel wins on this GPU"
    calibrate = commands.add("calibrate", f"{__package__}.calibrate:calibrate", summary)
    calibrate.add_argument(
        "model", metavar="MODEL", nargs="?", help="only its config is read"
    )
    calibrate.add_argument("--tensor-parallel-size", "-tp", type=positive, metavar="N")
    flag(calibrate, "--enable-expert-parallel", "as you give it to `vllm serve`")
    calibrate.add_argument(
        "--shape",
        dest="shapes",
        action="append",
        metavar="EXPERTS,N,K,TOP_K",
        help="a per-rank shape, as `vllm serve` logs it; can be repeated",
    )
    plot_option(calibrate, "draw the crossover")
    calibrate.add_argument(
        "options", nargs="*", metavar="-- OPTION", help="vLLM's engine options"
    )

    bench = benchmarks.add(
        "moe", f"{__package__}.bench:bench", "one block-FP8 MoE call"
    )
    bench.add_argument("--shape", dest="names", nargs="+", help="default: all five")
    bench.add_argument(
        "--m", dest="sizes", nargs="+", type=positive, help="token counts"
    )
    flag(bench, "--eager", "time eager calls, as in prefill, not CUDA graphs")
    flag(bench, "--retune", "give stock the best of a sweep over its tile sizes")

    block = benchmarks.add(
        "moe-block", f"{__package__}.block_bench:bench", "a whole MoE block"
    )
    block.add_argument(
        "--model", dest="models", nargs="+", choices=MODELS, help="default: all six"
    )
    block.add_argument(
        "--m", dest="sizes", nargs="+", type=positive, help="token counts"
    )

    for parser in (calibrate, bench, block):
        summary = "as you give it to `vllm serve`; default: auto"
        parser.add_argument(
            "--moe-backend", default="auto", metavar="NAME", help=summary
        )
