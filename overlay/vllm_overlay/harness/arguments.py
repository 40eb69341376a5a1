# SPDX-License-Identifier: Apache-2.0
"""Declare commands and their options, without importing the code that runs them."""

import argparse
import math
from pathlib import Path
from typing import Any


class Commands:
    """The subcommands of one parser."""

    def __init__(self, parser: argparse.ArgumentParser, metavar: str) -> None:
        self._subparsers = parser.add_subparsers(metavar=metavar, required=True)

    def add(self, name: str, function: str, summary: str) -> argparse.ArgumentParser:
        """`function` is "MODULE:NAME". It is called with the options as keywords."""
        parser = self._subparsers.add_parser(name, help=summary, description=summary)
        parser.set_defaults(verb=function)
        return parser

    def group(self, name: str, summary: str, metavar: str) -> "Commands":
        return Commands(self._subparsers.add_parser(name, help=summary), metavar)

    def parsers(self) -> list[argparse.ArgumentParser]:
        return list(self._subparsers.choices.values())


def flag(parser: argparse.ArgumentParser, name: str, summary: str, **more: Any) -> None:
    parser.add_argument(name, action="store_true", help=summary, **more)


def plot_option(parser: argparse.ArgumentParser, summary: str) -> None:
    parser.add_argument(
        "--plot", dest="plot_file", type=Path, metavar="FILE", help=summary
    )


def names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def positives(text: str) -> list[int]:
    return [positive(word) for word in names(text) or [text]]


def rate(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return value
