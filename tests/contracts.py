# SPDX-License-Identifier: Apache-2.0
"""A contract for import-linter, which has no notion of the standard library."""

import sys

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
