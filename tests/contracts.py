# SPDX-License-Identifier: Apache-2.0
"""Contracts that import-linter lacks."""

import ast
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output


class StandardLibrary(Contract):
    modules = fields.SetField(subfield=fields.StringField())

    def check(self, graph, verbose):
        allowed = {*sys.stdlib_module_names, "vllm_overlay"}
        found = [
            f"{module} -> {imported}"
            for module in sorted(graph.modules)
            if f"{module}.".startswith(tuple(f"{each}." for each in self.modules))
            for imported in graph.find_modules_directly_imported_by(module)
            if imported.partition(".")[0] not in allowed
        ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)


class AcyclicFiles(Contract):
    """For modules in vLLM's packages, which it could find only by importing vLLM."""

    directory = fields.StringField()

    def check(self, graph, verbose):
        root, imports = Path(self.directory), {}
        for file in root.rglob("*.py"):
            parts = file.relative_to(root.parent).with_suffix("").parts
            name = ".".join(parts).removesuffix(".__init__")
            imports[name] = list(_imports(ast.parse(file.read_bytes())))
        edges = {
            name: {max(imports.keys() & each, key=len, default="") for each in found}
            for name, found in imports.items()
        }
        try:
            TopologicalSorter(edges).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" <- ".join(check.metadata["cycle"]))


def _imports(node):
    """For each import that runs, the modules that it may mean."""
    if isinstance(node, ast.Import):
        yield from ({alias.name} for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ({node.module, f"{node.module}.{each.name}"} for each in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)
