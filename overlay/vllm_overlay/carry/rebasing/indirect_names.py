# SPDX-License-Identifier: Apache-2.0
"""Find the upstream names that a file relies on without a plain reference to them.

These are names in strings, as in `getattr` and `mock.patch`, methods that override
upstream's, and attributes of values whose type is unknown.
"""

import ast
import copy
import filecmp
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

_PROBE = "_overlay_probe"
_BY_NAME = ("getattr", "hasattr", "setattr", "patch.object")
_DOTTED = re.compile(r"vllm(\.\w+)+")
# `vllm.triton_utils` hands out Triton itself.
_UPSTREAM = re.compile(r"vllm(?!\.triton_utils$)")
_DEFINITION = re.compile(
    r"^\s*(?:async )?(?:def|class) (\w+)|^\s*(?:self\.)?(\w+)(?::| =)", re.MULTILINE
)


def spelled_out(tree: ast.Module) -> tuple[str, list[tuple[int, ast.Attribute]]]:
    """Rewrite the code with a plain reference for each name in a string or override.

    Return that code, and each new reference with the line that it came from.
    """
    code = ast.unparse(ast.fix_missing_locations(_Speller().visit(copy.deepcopy(tree))))
    probes = [
        (ast.literal_eval(node.args[0]), node.args[1])
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == _PROBE
    ]
    return code, [(n, each) for n, each in probes if isinstance(each, ast.Attribute)]


class _Speller(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node.args:
            case [owner, ast.Constant(str(name)), *_] if name.isidentifier():
                if ast.unparse(node.func).endswith(_BY_NAME):
                    both = ast.Tuple([_probe(node, owner, name), node])
                    return ast.Subscript(both, ast.Constant(1))
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> list[ast.stmt]:
        members = list(_members(node))
        self.generic_visit(node)
        probes = (
            ast.Expr(_probe(member, ast.Call(parent, [], []), name))
            for parent in node.bases
            for name, member in members
        )
        return [node, *probes]


def _probe(origin: ast.stmt | ast.expr, owner: ast.expr, name: str) -> ast.Call:
    arguments = [ast.Constant(origin.lineno), ast.Attribute(owner, name)]
    return ast.Call(ast.Name(_PROBE), arguments, [])


def _members(scope: ast.AST) -> Iterator[tuple[str, ast.stmt | ast.expr]]:
    """What a module or a class defines, with the attributes that methods assign."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name, node
            for inner in ast.walk(node):
                match inner:
                    case ast.Attribute(ast.Name("self"), name, ast.Store()):
                        yield name, inner
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, node
        elif isinstance(node, ast.stmt | ast.ExceptHandler | ast.Tuple):
            yield from _members(node)


def not_upstreams(tree: ast.Module) -> set[ast.AST]:
    """The attributes of other libraries, and those that the file sets on `self`."""
    imported = {
        alias.asname or alias.name.partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if not _UPSTREAM.match(getattr(node, "module", None) or alias.name)
        and not getattr(node, "level", 0)
    }

    def is_theirs(node: ast.expr) -> bool:
        if isinstance(node, ast.Attribute):
            return is_theirs(node.value)
        return isinstance(node, ast.Name) and node.id in imported

    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    on_self = [node for node in attributes if getattr(node.value, "id", "") == "self"]
    own = {node.attr for node in on_self if isinstance(node.ctx, ast.Store)}
    return {*filter(is_theirs, attributes), *(n for n in on_self if n.attr in own)}


class Vocabulary:
    """Tells which names the base defines somewhere, and the target nowhere."""

    def __init__(self, target: Path, base: Path, ours: Collection[str]) -> None:
        self._target, self._base, self._ours = target, base, ours

    def lost(self, node: ast.AST) -> Iterator[str]:
        """The names in this node that the target no longer has."""
        match node:
            case ast.Constant(str(text)) if _DOTTED.fullmatch(text):
                if _resolves(text, self._base) and not _resolves(text, self._target):
                    yield text
            case (
                ast.Constant(str(name))
                | ast.Attribute(attr=name)
                | ast.keyword(str(name))
            ) if self._is_lost(name):
                yield name

    def _is_lost(self, name: str) -> bool:
        # A plain word, such as "stock", is too likely to mean something else here.
        files = not re.fullmatch(r"_*[a-z]+", name) and self._dropped.get(name)
        if not files or name in self._defined:
            return False
        return any(name == file.stem or name in _definitions(file) for file in files)

    @functools.cached_property
    def _dropped(self) -> dict[str, list[Path]]:
        """By name, the base's files that seem to define it, unlike the target's."""
        files = defaultdict(list)
        for path in self._sources(self._base):
            old, new = self._base / path, self._target / path
            if not new.is_file():
                names = _likely_definitions(old) | {old.stem}
            elif filecmp.cmp(old, new, shallow=False):
                continue
            else:
                names = _likely_definitions(old) - _likely_definitions(new)
            for name in names:
                files[name].append(old)
        return files

    @functools.cached_property
    def _defined(self) -> set[str]:
        files = [self._target / path for path in self._sources(self._target)]
        return {file.stem for file in files}.union(*map(_likely_definitions, files))

    def _sources(self, root: Path) -> Iterator[str]:
        paths = (str(file.relative_to(root)) for file in root.glob("vllm/**/*.py"))
        return (path for path in paths if path not in self._ours)


def _definitions(file: Path) -> set[str]:
    with suppress(SyntaxError, ValueError):
        tree = ast.parse(file.read_bytes())
        classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
        return {name for scope in (tree, *classes) for name, _ in _members(scope)}
    return set()


def _likely_definitions(file: Path) -> set[str]:
    """Much faster than parsing, and it also counts local variables."""
    found = _DEFINITION.findall(file.read_text(errors="replace"))
    return {declared or assigned for declared, assigned in found}


def _resolves(dotted: str, root: Path) -> bool:
    """Whether this is a module, or a name that a module has."""
    words, package = dotted.split("."), root
    while words and (package / words[0]).is_dir():
        package /= words.pop(0)
    module = package / "__init__.py"
    if words and (package / f"{words[0]}.py").is_file():
        module = package / f"{words.pop(0)}.py"
    return not words or (module.is_file() and set(words) <= _likely_definitions(module))
