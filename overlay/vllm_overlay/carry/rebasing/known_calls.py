# SPDX-License-Identifier: Apache-2.0
"""Find calls that upstream has added to a method that a fast path stands in for.

A module lists the calls that it has accounted for in a literal:
`KNOWN_CALLS = {"vllm.module.Class": {"method": "name other_name"}}`.
"""

import ast
import builtins
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def unknown_calls(module: ast.Module, target: Path) -> Iterator[tuple[int, str]]:
    """Each message comes with the line of the literal."""
    for node in module.body:
        match node:
            case ast.Assign([ast.Name("KNOWN_CALLS")], table):
                for owner, methods in ast.literal_eval(table).items():
                    for message in _compare(owner, methods, target):
                        yield node.lineno, message


def _compare(owner: str, methods: dict[str, str], target: Path) -> Iterator[str]:
    *package, name = owner.split(".")
    definitions = _methods(target.joinpath(*package).with_suffix(".py"), name)
    for method, known in methods.items():
        if method not in definitions:
            yield f"{name}.{method} no longer exists"
            continue
        called = set(_called(definitions[method]))
        if new := ", ".join(sorted(called.difference(known.split(), dir(builtins)))):
            yield f"{name}.{method} now calls {new}, which KNOWN_CALLS does not list"


def _methods(file: Path, owner: str) -> dict[str, ast.FunctionDef]:
    with suppress(FileNotFoundError, SyntaxError):
        return {
            member.name: member
            for node in ast.parse(file.read_bytes()).body
            if isinstance(node, ast.ClassDef) and node.name == owner
            for member in node.body
            if isinstance(member, ast.FunctionDef)
        }
    return {}


def _called(definition: ast.FunctionDef) -> Iterator[str]:
    for node in (node for line in definition.body for node in ast.walk(line)):
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
                yield name
