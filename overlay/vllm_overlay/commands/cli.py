# SPDX-License-Identifier: Apache-2.0
"""The `vllm-overlay` command: its arguments, and which module runs each verb."""

import argparse
import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from vllm_overlay import __version__
from vllm_overlay.carry import UPSTREAM
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.models import DIMENSIONS


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(list(sys.argv[1:] if argv is None else argv))
    # Imported late: most verbs need neither torch nor vLLM, and start at once.
    module, _, function = options.pop("verb").partition(":")
    return report_errors(lambda: getattr(_load(module), function)(**options))


def _load(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"vllm_overlay.{module}")
    except ModuleNotFoundError as error:
        if error.name not in ("jedi", "packaging", "remotezip"):
            raise
        raise OverlayError(
            f"this needs the package {error.name}. Use scripts/rebase.sh, or install "
            "vllm-overlay's extra `rebase`."
        ) from None


def parse(words: list[str]) -> dict[str, Any]:
    # How argparse treats `--` after options depends on the Python version.
    if words[:2] == ["bench", "serve"] and "--" in words:
        end = words.index("--")
        return vars(_parser().parse_args(words[:end])) | {"options": words[end + 1 :]}
    return vars(_parser().parse_args(words))


def report_errors(action: Callable[[], int | None]) -> int:
    """Return the action's exit status. What a user can fix gets no traceback."""
    try:
        return int(action() or 0)
    except (OverlayError, OSError) as error:
        print(f"vllm-overlay: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-overlay", description="Run, check and measure the vLLM patch set."
    )
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(metavar="COMMAND", required=True)

    status = _add(verbs, "status", "commands:status", "show the state of each patch")
    _flag(status, "--json", "as JSON", dest="as_json")
    _add(verbs, "build", "commands:build", "build the patched tree and print its path")
    prune = _add(verbs, "prune", "commands:prune", "remove old trees that are idle")
    _flag(prune, "--all", "the current one too", dest="everything")
    run = _add(verbs, "run", "launch:run", "run a command with the overlay on")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="-- CMD")
    _add(verbs, "check", "check:check", "run each patch beside stock")
    _add_calibrate(verbs)
    bench = verbs.add_parser("bench", help="time the overlay against stock")
    _add_benchmarks(bench.add_subparsers(metavar="AREA", required=True))
    _add_checkout_verbs(verbs)
    _add_rebase_verbs(verbs)
    return parser


def _add_calibrate(verbs: Any) -> None:
    summary = "measure where each MoE path wins on this GPU"
    verb = _add(verbs, "calibrate", "moe.calibrate:calibrate", summary)
    verb.add_argument(
        "model", metavar="MODEL", nargs="?", help="only its config is read"
    )
    verb.add_argument("--tensor-parallel-size", "-tp", type=_positive, metavar="N")
    verb.add_argument(
        "--shape",
        dest="shapes",
        action="append",
        metavar="EXPERTS,N,K,TOP_K",
        help="a per-rank shape, as `vllm serve` logs it; can be repeated",
    )
    verb.add_argument(
        "--plot", dest="plot_file", type=Path, metavar="FILE", help="draw the crossover"
    )
    _add_moe_backend(verb)


def _add_moe_backend(verb: argparse.ArgumentParser) -> None:
    summary = "as you give it to `vllm serve`; default: auto"
    verb.add_argument("--moe-backend", default="auto", metavar="NAME", help=summary)


def _add_checkout_verbs(verbs: Any) -> None:
    apply = _add(verbs, "apply", "carry.apply:apply", "commit the patches onto vLLM")
    apply.add_argument("checkout", type=Path, metavar="CHECKOUT", help="vLLM's source")
    _flag(apply, "--check", "say what would happen, and write nothing")
    _flag(apply, "--reverse", "take the patches out again")
    apply.add_argument(
        "--only", type=_names, action="extend", metavar="NAMES", help="comma-separated"
    )
    export = _add(verbs, "export", "carry.export:export", "save a checkout's patches")
    export.add_argument("checkout", type=Path, metavar="CHECKOUT", nargs="?")
    export.add_argument(
        "--mailbox", type=Path, metavar="DIR", help="write patches for `git am` instead"
    )
    _flag(export, "--prune", "remove the patches that the checkout lacks")
    _flag(export, "--force", "overwrite files that were edited here meanwhile")


def _add_rebase_verbs(verbs: Any) -> None:
    rebase = _add(verbs, "rebase", "carry.rebase:rebase", "move to another vLLM")
    rebase.add_argument(
        "target", metavar="TARGET", nargs="?", help="a tag, a checkout or a version"
    )
    _flag(rebase, "--write", "save the result, if no patch needs work")
    rebase.add_argument(
        "--report", dest="report_file", type=Path, metavar="FILE", help="save as JSON"
    )
    _flag(rebase, "--continue", "go on after resolving by hand", dest="resume")
    _flag(rebase, "--abort", "discard the rebase in progress")
    rebase.add_argument("--base", help="where the base version's source is, as TARGET")
    rebase.add_argument("--version", help="TARGET's version, if it is not a release")
    follow = _add(verbs, "follow", "carry.follow:follow", "try vLLM's newest release")
    _flag(follow, "--publish", "open a pull request or an issue, with gh")
    for verb in (rebase, follow):
        verb.add_argument(
            "--upstream", default=UPSTREAM, metavar="URL", help="where tags are found"
        )


def _add_benchmarks(areas: Any) -> None:
    _add(areas, "import", "bench.imports:bench", "the cost of the shim")
    moe = _add(areas, "moe", "bench.moe:bench", "one block-FP8 MoE call")
    moe.add_argument("--shape", dest="names", nargs="+", help="default: all five")
    moe.add_argument(
        "--m", dest="sizes", nargs="+", type=_positive, help="token counts"
    )
    _flag(moe, "--eager", "time eager calls, as in prefill, not CUDA graphs")
    _flag(moe, "--retune", "give stock the best of a sweep over its tile sizes")
    _add_moe_backend(moe)
    serve = _add(areas, "serve", "bench.serve:bench", "`vllm serve`, off and on")
    serve.add_argument(
        "model", help=f"a model, or for random weights one of {', '.join(DIMENSIONS)}"
    )
    serve.add_argument(
        "--batch",
        dest="batches",
        type=_positives,
        action="extend",
        metavar="SIZES",
        help="comma-separated; default: 1,4,16,64",
    )
    serve.add_argument(
        "options", nargs="*", metavar="-- OPTION", help="passed to `vllm serve`"
    )
    _add(areas, "planner", "bench.planner:bench", "MiniMax-M3's planner")
    _add(areas, "rocm", "bench.rocm:bench", "DeepSeek-V4's decode on ROCm")
    _add(areas, "mapper", "bench.mapper:bench", "DeepSeek-V4's top-k mapper")
    indexer = _add(areas, "indexer", "bench.indexer:bench", "DeepSeek-V4's indexer")
    indexer.add_argument(
        "--batch",
        dest="batches",
        nargs="+",
        type=_batch,
        metavar="REQUESTSxROWS",
        help="default: 1x1 1x6 8x6 32x1",
    )
    indexer.add_argument("--tokens", nargs="+", type=_positive, help="context lengths")
    indexer.add_argument(
        "--plot", dest="plot_file", type=Path, metavar="FILE", help="draw time per key"
    )
    _add(areas, "buckets", "bench.buckets:bench", "DeepSeek-V4's decode step")
    _add(areas, "portable", "bench.portable:bench", "DeepSeek-V4's path for sm_80")
    for area in areas.choices.values():
        area.add_argument(
            "--json", dest="output", type=Path, metavar="FILE", help="save the rows"
        )


def _add(verbs: Any, name: str, verb: str, summary: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = verbs.add_parser(
        name, help=summary, description=summary
    )
    parser.set_defaults(verb=verb)
    return parser


def _flag(verb: argparse.ArgumentParser, name: str, summary: str, **more: Any) -> None:
    verb.add_argument(name, action="store_true", help=summary, **more)


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _batch(text: str) -> tuple[int, int]:
    requests, times, rows = text.lower().partition("x")
    return _positive(requests), _positive(rows) if times else 1


def _positives(text: str) -> list[int]:
    return [_positive(word) for word in _names(text) or [text]]


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
