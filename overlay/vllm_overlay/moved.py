# SPDX-License-Identifier: Apache-2.0
"""Keep the module paths and names of release 0.1.0 importable."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

_PREFIX = "vllm_overlay."
# Each old module, and the module or the modules that have its contents now.
MOVED = {
    "applier": "core.applier",
    "bench.buckets": "suites.context_buckets.bench",
    "bench.busy": "harness.busy",
    "bench.engines": "suites.deepseek_v4.engine_pair",
    "bench.headline": "commands.headline",
    "bench.imports": "suites.overlay_hooks.bench",
    "bench.indexer": "suites.dsv4_indexer.bench",
    "bench.mapper": "suites.topk_mapper_bounds.bench",
    "bench.moe": "suites.moe_dispatch.bench",
    "bench.planner": "suites.msa_planner.bench",
    "bench.portable": "suites.dsv4_portable.bench",
    "bench.report": (
        "commands.report suites.moe_dispatch.figures suites.dsv4_indexer.figures"
    ),
    "bench.results": "harness.results",
    "bench.rocm": "suites.rocm_dense_decode.bench",
    "bench.serve": "suites.serving.bench",
    "bench.serving.arms": "suites.serving.arms",
    "bench.serving.client": "suites.serving.client",
    "bench.serving.evidence": "suites.serving.evidence",
    "bench.serving.probe": "suites.serving.probe",
    "bench.serving.record": "suites.serving.record",
    "bench.tables": "commands.report",
    "bench.timing": "harness.timing",
    "cache": "core.cache",
    "carry.api": "carry.rebasing.api",
    "carry.checkout": "carry.repository.checkout",
    "carry.entry": "carry.patch_set.full_patch",
    "carry.git": "carry.repository.git",
    "carry.history": "carry.patch_set.history",
    "carry.mailbox": "carry.patch_set.mailbox",
    "carry.messages": "carry.repository.messages",
    "carry.outcome": "carry.rebasing.report",
    "carry.picking": "carry.rebasing.cherry_pick",
    "carry.releases": "carry.rebasing.downloads",
    "carry.sources": "carry.rebasing.sources",
    "carry.store": "carry.patch_set.writing",
    "carry.survey": "carry.rebasing.trial",
    "carry.transaction": "carry.repository.transaction",
    "carry.vendored": "carry.rebasing.vendored",
    "carry.workbench": "carry.repository.scratch",
    "carry.workspace": "carry.rebasing.state",
    "check": "commands.check harness.finding",
    "children": "core.children",
    "cli": "commands.cli",
    "commands": "commands.tree",
    "cpu": "harness.cpu",
    "diff": "core.diff",
    "dsv4.check_buckets": "suites.context_buckets.check",
    "dsv4.check_rocm": "suites.rocm_dense_decode.check",
    "dsv4.decode": "suites.rocm_dense_decode.decode",
    "dsv4.engine": "suites.deepseek_v4.engine",
    "dsv4.gfx950": "suites.rocm_dense_decode.emulation",
    "dsv4.graphs": "suites.context_buckets.graphs",
    "dsv4.inputs": "suites.deepseek_v4.inputs",
    "dsv4.mapper": "suites.topk_mapper_bounds.check",
    "dsv4.model": "suites.deepseek_v4.model",
    "dsv4.probe": "suites.deepseek_v4.probe",
    "dsv4.stock": "harness.stock",
    "dsv4.weights": "suites.deepseek_v4.weights",
    "errors": "core.errors",
    "fp8": "harness.fp8",
    "gpu": "harness.gpu",
    "indexer.check": "suites.dsv4_indexer.check",
    "indexer.step": "suites.dsv4_indexer.step",
    "install": "core.install",
    "launch": "core.launch",
    "merge": "core.merge",
    "models": "harness.models",
    "moe.calibrate": "suites.moe_dispatch.calibrate",
    "moe.check": "suites.moe_dispatch.check",
    "moe.crossover": "suites.moe_dispatch.crossover",
    "moe.inputs": "suites.moe_dispatch.inputs",
    "moe.layer": "suites.moe_dispatch.layer",
    "moe.model_config": "suites.moe_dispatch.model_config",
    "moe.oracle": "suites.moe_dispatch.oracle",
    "moe.plot": "suites.moe_dispatch.plot",
    "moe.retune": "suites.moe_dispatch.retune",
    "moe.table_file": "suites.moe_dispatch.table_file",
    "moe.workload": "suites.moe_dispatch.workload",
    "output": "core.output",
    "patch": "core.patch",
    "payload": "core.payload",
    "planner.case": "suites.msa_planner.case",
    "planner.check": "suites.msa_planner.check",
    "planner.inputs": "suites.msa_planner.inputs",
    "planner.library": "suites.msa_planner.library",
    "planner.parity": "suites.msa_planner.parity",
    "plots": "harness.plots",
    "portable.check": "suites.dsv4_portable.check",
    "portable.kernels": "suites.dsv4_portable.kernels",
    "portable.pretend": "suites.dsv4_portable.pretend",
    "portable.sample": "suites.dsv4_portable.sample",
    "portable.verdict": "suites.dsv4_portable.verdict",
    "profiling": "harness.profiling",
    "quickstart": "commands.quickstart",
    "random_model": "harness.random_model",
    "series": "core.series",
    "server": "harness.server",
    "settings": "core.settings",
    "shim": "core.shim",
    "text": "core.text",
    "tree": "core.tree",
}
# By old module, the names that changed with the move.
RENAMED = {
    "carry.entry": {
        "Entry": "FullPatch",
        "entry_from_commit": "patch_from_commit",
        "load_entries": "load_patches",
    },
    "carry.survey": {"survey": "try_patches"},
    "carry.workbench": {"Workbench": "ScratchRepository"},
    "carry.workspace": {"Workspace": "RebaseState"},
}
_PACKAGES = {old.rpartition(".")[0] for old in MOVED} - {"", "carry"}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def attributes_of(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which looks where its contents went."""
    old = module.removeprefix(_PREFIX)

    def look_up(name: str) -> Any:
        current = RENAMED.get(old, {}).get(name, name)
        for new in () if name.startswith("__") else MOVED[old].split():
            if hasattr(found := importlib.import_module(_PREFIX + new), current):
                return getattr(found, current)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return look_up


class _Finder:
    """Finds and loads the old modules. `commands` is a real package now."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        old = name.removeprefix(_PREFIX)
        if old == name or old == "commands" or not (old in MOVED or old in _PACKAGES):
            return None
        return ModuleSpec(name, self, is_package=old in _PACKAGES)  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix(_PREFIX)
        if old in RENAMED or " " in MOVED.get(old, ""):
            vars(module)["__getattr__"] = attributes_of(module.__name__)
        elif old in MOVED:
            # The very same module, so that assigning to its attributes works too.
            sys.modules[module.__name__] = importlib.import_module(_PREFIX + MOVED[old])

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        new = _PREFIX + MOVED[name.removeprefix(_PREFIX)].split()[0]
        code = f"import runpy; runpy.run_module({new!r}, None, '__main__', True)"
        return compile(code, name, "exec")
