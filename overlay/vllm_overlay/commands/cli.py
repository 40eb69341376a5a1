# SPDX-License-Identifier: Apache-2.0
"""The `vllm-overlay` command: its arguments, and which module runs each command."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from vllm_overlay import __version__
from vllm_overlay.carry import UPSTREAM
from vllm_overlay.commands import discovery, pasted
from vllm_overlay.core.errors import OverlayError, report_errors
from vllm_overlay.harness import results
from vllm_overlay.harness.arguments import Commands, flag, names, positive


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name need not be UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")

    def run() -> Any:
        options = parse(words)
        if words[0] == "bench":  # Refuse a file of other contents before measuring.
            results.saved_in(options["output"])
        # Imported late: most commands need neither torch nor vLLM, and start at once.
        module, _, function = options.pop("verb").partition(":")
        return getattr(_load(module), function)(**options)

    return report_errors(run)


def _load(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in ("jedi", "packaging", "remotezip"):
            raise
        raise OverlayError(
            f"this needs the package {error.name}. Use scripts/rebase.sh, or install "
            "vllm-overlay's extra `rebase`."
        ) from None


def parse(words: list[str]) -> dict[str, Any]:
    parser = _parser()
    if words[:1] == ["explain"]:
        own, variables = pasted.unpack(words[1:])
        words = ["explain", *own]
        parser.set_defaults(variables=variables)
    # A command with an argument `options` takes all that follows `--`. How argparse
    # treats `--` after other options depends on the Python version.
    if (
        words[:1] in (["bench"], ["calibrate"], ["compare"], ["explain"])
        and "--" in words
    ):
        end = words.index("--")
        if "options" in (parsed := vars(parser.parse_args(words[:end]))):
            return parsed | {"options": words[end + 1 :]}
    return vars(parser.parse_args(words))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-overlay", description="Run, check and measure the vLLM patch set."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = Commands(parser, "COMMAND")
    _add_serving_commands(commands)
    benchmarks = commands.group("bench", "time the overlay against stock", "AREA")
    for suite in discovery.modules("cli"):
        suite.add_commands(commands, benchmarks)
    for benchmark in benchmarks.parsers():
        benchmark.add_argument(
            "--json", dest="output", type=Path, metavar="FILE", help="save the rows"
        )
    _add_checkout_commands(commands)
    _add_rebase_commands(commands)
    return parser


def _add_serving_commands(commands: Commands) -> None:
    tree = "vllm_overlay.commands.tree"
    status = commands.add("status", f"{tree}:status", "show the state of each patch")
    flag(status, "--json", "as JSON", dest="as_json")
    commands.add("build", f"{tree}:build", "build the patched tree and print its path")
    prune = commands.add("prune", f"{tree}:prune", "remove old trees that are idle")
    flag(prune, "--all", "the current one too", dest="everything")
    run = commands.add(
        "run", "vllm_overlay.core.launch:run", "run a command with the overlay on"
    )
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="-- CMD")
    check = commands.add(
        "check", "vllm_overlay.commands.check:check", "run each patch beside stock"
    )
    check.add_argument(
        "--only", type=names, action="extend", metavar="NAMES", help="comma-separated"
    )
    flag(check, "--quick", "serve no model, which takes minutes on Ampere and Ada")
    flag(check, "--json", "as JSON", dest="as_json")
    try_gpu = commands.add(
        "try-gpu",
        "vllm_overlay.commands.try_gpu:try_gpu",
        "check and measure this GPU, and print a report to share",
    )
    try_gpu.add_argument(
        "--minutes", type=positive, default=10, help="at most; default: 10"
    )
    explain = commands.add(
        "explain",
        "vllm_overlay.commands.explain:explain",
        "say which patches would speed up a model; needs no GPU and no weights",
    )
    explain.add_argument(
        "model", metavar="MODEL", help="as for `vllm serve`, or that whole command"
    )
    explain.add_argument(
        "--gpu", metavar="NAME", help="such as H100; default: this machine's, or H200"
    )
    explain.add_argument("--tensor-parallel-size", "-tp", type=positive, metavar="N")
    flag(explain, "--json", "as JSON", dest="as_json")
    explain.add_argument(
        "options", nargs="*", metavar="-- OPTION", help="as for `vllm serve`"
    )


def _add_checkout_commands(commands: Commands) -> None:
    apply = commands.add(
        "apply", "vllm_overlay.carry.apply:apply", "commit the patches onto vLLM"
    )
    apply.add_argument("checkout", type=Path, metavar="CHECKOUT", help="vLLM's source")
    flag(apply, "--check", "say what would happen, and write nothing")
    flag(apply, "--reverse", "take the patches out again")
    apply.add_argument(
        "--only", type=names, action="extend", metavar="NAMES", help="comma-separated"
    )
    export = commands.add(
        "export", "vllm_overlay.carry.export:export", "save a checkout's patches"
    )
    export.add_argument("checkout", type=Path, metavar="CHECKOUT", nargs="?")
    export.add_argument(
        "--mailbox", type=Path, metavar="DIR", help="write patches for `git am` instead"
    )
    flag(export, "--prune", "remove the patches that the checkout lacks")
    flag(export, "--force", "overwrite files that were edited here meanwhile")
    take = commands.add(
        "import",
        "vllm_overlay.carry.import_patch:import_patch",
        "add a change to a private patch set",
    )
    take.add_argument(
        "source",
        metavar="SOURCE",
        help="a diff or mailbox, commits as A..B, or a pull request's number or URL",
    )
    take.add_argument(
        "--into", type=Path, required=True, metavar="DIR", help="the patch set"
    )
    take.add_argument("--name", help="the patch's name; default: from SOURCE")
    take.add_argument(
        "--checkout", type=Path, default=Path(), help="where A..B is; default: here"
    )
    take.add_argument(
        "--upstream", default=UPSTREAM, metavar="URL", help="where pull requests are"
    )


def _add_rebase_commands(commands: Commands) -> None:
    rebase = commands.add(
        "rebase", "vllm_overlay.carry.rebase:rebase", "move to another vLLM"
    )
    rebase.add_argument(
        "target",
        metavar="TARGET",
        nargs="?",
        help="a tag, a branch, a checkout or a version",
    )
    flag(rebase, "--write", "save the result, if no patch needs work")
    rebase.add_argument(
        "--report", dest="report_file", type=Path, metavar="FILE", help="save as JSON"
    )
    flag(rebase, "--continue", "go on after resolving by hand", dest="resume")
    flag(rebase, "--abort", "discard the rebase in progress")
    rebase.add_argument("--base", help="where the base version's source is, as TARGET")
    rebase.add_argument("--version", help="TARGET's version, if it is not a release")
    follow = commands.add(
        "follow", "vllm_overlay.carry.follow:follow", "try vLLM's newest release"
    )
    flag(follow, "--main", "report on vLLM's main branch instead")
    flag(follow, "--publish", "open a pull request or an issue, with gh")
    follow.add_argument(
        "--save", type=Path, metavar="FILE", help="save the result for `publish`"
    )
    publish = commands.add(
        "publish", "vllm_overlay.carry.publish:publish", "publish what `follow` saved"
    )
    publish.add_argument("file", type=Path, metavar="FILE")
    for parser in (rebase, follow):
        parser.add_argument(
            "--upstream", default=UPSTREAM, metavar="URL", help="where tags are found"
        )
