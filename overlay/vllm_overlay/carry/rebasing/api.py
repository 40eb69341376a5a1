# SPDX-License-Identifier: Apache-2.0
"""Check our uses of upstream's names and signatures against another vLLM.

The check is static: none of vLLM is imported, so it needs no torch and no GPU. Where
the analysis cannot follow something in the base either, it reports nothing.
"""

import ast
import filecmp
import inspect
import sys
from collections.abc import Collection, Container, Iterator
from contextlib import contextmanager
from pathlib import Path

import jedi
import parso.cache

from vllm_overlay.carry.rebasing.indirect_names import (
    Vocabulary,
    not_upstreams,
    spelled_out,
)
from vllm_overlay.carry.rebasing.known_calls import unknown_calls
from vllm_overlay.carry.rebasing.report import Problem


def find_problems(
    path: str, target: Path, base: Path, lines: Container[int] | None = None
) -> list[Problem]:
    """Check the target's file: all of it, or the lines that a patch added."""
    return Comparison(target, base, [path] if lines is None else []).of(path, lines)


class Comparison:
    """Two source trees with the patches on them, and the paths of our own modules."""

    def __init__(self, target: Path, base: Path, ours: Collection[str]) -> None:
        # Or parso forgets files with an old mtime, while Jedi still expects them.
        parso.cache._CACHED_SIZE_TRIGGER = sys.maxsize
        self._target, self._base = target, base
        self._vocabulary = Vocabulary(target, base, ours)
        # Where the analysis itself failed.
        self.unchecked: set[Problem] = set()

    def of(
        self, path: str, lines: Container[int] | None = None, root: Path | None = None
    ) -> list[Problem]:
        """Check a file of the target, or one below `root` that imports from it."""
        try:
            code = ((root or self._target) / path).read_text(encoding="utf-8-sig")
            tree = ast.parse(code)
        except (SyntaxError, ValueError) as error:
            line = getattr(error, "lineno", None) or 1
            return [Problem(path, line, f"it is not valid Python: {error}")]

        def readers(text: str) -> tuple[_Reader, _Reader]:
            """The same text is read against both trees."""
            new = _Reader(text, path, self._target, root)
            return new, _Reader(text, path, self._base, root)

        new, old = readers(code)
        excused: set[ast.stmt] = set()
        for block in (each for each in ast.walk(tree) if isinstance(each, ast.Try)):
            with self._analysing(path, block.lineno, block.body[0]):
                excused |= _with_working_alternative(block, new)
        nodes = [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.stmt | ast.expr | ast.keyword)
            and (lines is None or node.lineno in lines)
            and node not in excused
        ]
        found: set[tuple[int, str]] = set()
        for node in nodes:
            with self._analysing(path, node.lineno, node):
                messages = _check(node, new, old, in_upstream_file=lines is not None)
                found.update((node.lineno, message) for message in messages)
        if lines is None:
            found.update(unknown_calls(tree, self._target))
            spelled, references = spelled_out(tree)
            if references:
                new, old = readers(spelled)
            for line, node in references:
                with self._analysing(path, line, node):
                    if _is_gone(node, new, old):
                        name = ast.unparse(node).replace("().", ".")
                        found.add((line, f"{name} no longer exists"))
        # Last, for what the analysis of types could not follow.
        foreign = not_upstreams(tree)
        found |= {
            (node.lineno, f"vLLM no longer defines {name}")
            for node in nodes
            if node not in foreign
            for name in self._vocabulary.lost(node)
            if not any(name in message for _, message in found)
        }
        return sorted(Problem(path, line, message) for line, message in found)

    @contextmanager
    def _analysing(self, path: str, line: int, node: ast.AST) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Jedi's own faults are of any type.
            subject = ast.unparse(node).partition("\n")[0][:80]
            message = f"{subject} was not checked: the analysis failed ({error!r})"
            self.unchecked.add(Problem(path, line, message))


class _Reader:
    """Answers questions about one file's names, within one source tree."""

    def __init__(self, code: str, path: str, root: Path, outside: Path | None) -> None:
        self.root, self.lines, self.is_outside = root, code.split("\n"), bool(outside)
        search = [str(each) for each in (root, outside) if each]
        self.script = jedi.Script(
            code,
            path=(outside or root) / path,
            project=jedi.Project(root, sys_path=search, smart_sys_path=False),
            environment=jedi.InterpreterEnvironment(),
        )

    def exists(self, line: int, offset: int) -> bool:
        return bool(self.script.goto(*self._position(line, offset)))

    def defines(self, node: ast.expr) -> bool:
        """Whether the name that ends this expression is defined in vLLM."""
        return any(map(self._is_vllm, self.script.goto(*self._end(node))))

    def knows_type(self, node: ast.expr) -> bool:
        return any(map(self._is_vllm, self.script.infer(*self._end(node))))

    def signatures(self, call: ast.Call) -> list[jedi.api.classes.Signature]:
        line, column = self._end(call.func)
        return list(filter(self._is_vllm, self.script.get_signatures(line, column + 1)))

    def same_file(self, found: jedi.api.classes.BaseName, other: "_Reader") -> bool:
        """Whether the file that defines this is the same in the other tree."""
        twin = other.root / found.module_path.relative_to(self.root)
        return twin.is_file() and filecmp.cmp(found.module_path, twin, shallow=False)

    def abstract_methods(self, parent: ast.expr) -> set[str]:
        named = parent.value if isinstance(parent, ast.Subscript) else parent
        return {
            member.name
            for definition in self.script.infer(*self._end(named))
            if self._is_vllm(definition) and definition.type == "class"
            for member in definition.defined_names()
            if member.type == "function"
            and "abstractmethod" in member.get_line_code(before=1)
        }

    def _is_vllm(self, name: jedi.api.classes.BaseName) -> bool:
        path = name.module_path
        return path is not None and path.is_relative_to(self.root)

    def _end(self, node: ast.expr) -> tuple[int, int]:
        return self._position(node.end_lineno or 0, node.end_col_offset or 0)

    def _position(self, line: int, offset: int) -> tuple[int, int]:
        """`ast` counts bytes, and Jedi counts characters."""
        return line, len(self.lines[line - 1].encode()[:offset].decode())


def _check(
    node: ast.AST, new: _Reader, old: _Reader, in_upstream_file: bool
) -> Iterator[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        # A check may import from a patch that this release lacks.
        never = _missing_imports(node, old) if new.is_outside else ()
        if missing := set(_missing_imports(node, new)):
            yield from missing.difference(never)
    elif isinstance(node, ast.Name):
        read = in_upstream_file and isinstance(node.ctx, ast.Load)
        if read and not new.exists(node.lineno, node.col_offset):
            yield f"the name {node.id} is not defined here"
    elif isinstance(node, ast.Attribute):
        if _is_gone(node, new, old):
            yield f"{ast.unparse(node)} no longer exists"
    elif isinstance(node, ast.Call):
        if isinstance(node.func, ast.Name | ast.Attribute):
            yield from _misfit(node, new, old)
    elif isinstance(node, ast.ClassDef):
        own = {getattr(member, "name", None) for member in node.body}
        for parent in node.bases:
            for name in new.abstract_methods(parent) - own:
                if name not in old.abstract_methods(parent):
                    yield f"{node.name} lacks the new abstract method {name}"


def _is_gone(node: ast.Attribute, new: _Reader, old: _Reader) -> bool:
    return not new.defines(node) and new.knows_type(node.value) and old.defines(node)


def _with_working_alternative(node: ast.Try, new: _Reader) -> set[ast.stmt]:
    """The imports of a `try`, if it has one branch whose imports all succeed.

    That is how a module uses a name that differs between supported releases.
    """
    branches: list[list[ast.Import | ast.ImportFrom]] = [
        [line for line in body if isinstance(line, ast.Import | ast.ImportFrom)]
        for body in (node.body, *(handler.body for handler in node.handlers))
    ]
    for imports in filter(None, branches):
        if not any(any(_missing_imports(each, new)) for each in imports):
            return {line for branch in branches for line in branch}
    return set()


def _missing_imports(node: ast.Import | ast.ImportFrom, new: _Reader) -> Iterator[str]:
    module = ""
    if isinstance(node, ast.ImportFrom):
        module = f"{'.' * node.level}{node.module or ''}."
    for alias in node.names:
        name = module + alias.name
        ours = name.partition(".")[0] in ("vllm", "") and alias.name != "*"
        if ours and not new.exists(alias.lineno, alias.col_offset + len(alias.name)):
            yield f"cannot import {name}"


def _misfit(call: ast.Call, new: _Reader, old: _Reader) -> Iterator[str]:
    found = new.signatures(call)
    signatures = [_signature(each) for each in found]
    # One fitting signature is enough: there may be overloads, or one a platform.
    errors = [_binding_error(call, each) for each in signatures]
    if not any(errors) and all(new.same_file(each, old) for each in found):
        return  # Spares parsing the base.
    earlier = [_signature(each) for each in old.signatures(call)]
    if all(errors):
        if not earlier or not all(_binding_error(call, each) for each in earlier):
            yield f"the call of {ast.unparse(call.func)} does not fit: {errors[0]}"
    elif len(signatures) == len(earlier) == 1:
        before, after = list(earlier[0].parameters), list(signatures[0].parameters)
        for position, name in enumerate(before[: len(_positional(call))]):
            if name in after and after.index(name) != position:
                yield f"{ast.unparse(call.func)} has moved its parameter {name}"
                return


def _positional(call: ast.Call) -> list[ast.expr]:
    """The positional arguments up to the first `*`."""
    starred = [isinstance(each, ast.Starred) for each in call.args]
    return call.args[: starred.index(True)] if any(starred) else call.args


def _binding_error(call: ast.Call, signature: inspect.Signature) -> str | None:
    arguments = _positional(call)
    keywords = {each.arg: each for each in call.keywords if each.arg}
    whole = len(arguments) + len(keywords) == len(call.args) + len(call.keywords)
    try:
        (signature.bind if whole else signature.bind_partial)(*arguments, **keywords)
    except TypeError as error:
        return str(error)
    return None


def _signature(found: jedi.api.classes.Signature) -> inspect.Signature:
    parameters = (
        inspect.Parameter(
            each.name,
            each.kind,
            default=None if "=" in each.to_string() else inspect.Parameter.empty,
        )
        for each in found.params
    )
    # Unvalidated: a keyword-only dataclass has defaults in any order.
    return inspect.Signature(list(parameters), __validate_parameters__=False)
