# SPDX-License-Identifier: Apache-2.0
"""Turn the overlay on, for a command or for this process."""

import os
import shutil
import signal
import sys
import sysconfig
from typing import NoReturn

from vllm_overlay.core import children
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.series import Series


def environment(**overrides: str) -> dict[str, str]:
    """The environment for a separate run, in which `import vllm` finds the shim."""
    variables = dict(os.environ)
    variables.pop(children.PARENT, None)
    children.put_on_path(Series.default().overlay, variables)
    # Python would otherwise look in the working directory before PYTHONPATH.
    variables["PYTHONSAFEPATH"] = "1"
    # Find `vllm` and its build tools even if the virtual environment is not active.
    search = variables.get("PATH", os.defpath).split(os.pathsep)
    if (scripts := sysconfig.get_path("scripts")) not in search:
        variables["PATH"] = os.pathsep.join([scripts, *search])
    return variables | overrides


def run(command: list[str]) -> NoReturn:
    """Become `command`, so that signals and the exit status are its own."""
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        raise OverlayError(
            "no command given. Try: vllm-overlay run -- vllm serve MODEL"
        )
    # The user's own PATH comes first, so that this starts what their shell would.
    search = os.environ.get("PATH", os.defpath).split(os.pathsep)
    if (scripts := sysconfig.get_path("scripts")) not in search:
        search.append(scripts)
    variables = environment(PATH=os.pathsep.join(search))
    program = shutil.which(command[0], path=variables["PATH"])
    if program is None:
        raise OverlayError(f"cannot run {command[0]!r}: no such program on PATH.")
    sys.stdout.flush()
    # Python ignores these, and the command would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(program, command, variables)


def enable(*required: str) -> None:
    """Make this process's `import vllm` load the overlay, with the named patches."""
    for patch in current_merge().patches:
        if patch.name in required and patch.state not in ("applied", "upstream"):
            fix = (
                "Unset VLLM_OVERLAY_DISABLE"
                if patch.state == "disabled"
                else f"Use the CUDA build of vLLM {Series.default().base_version()}"
            )
            raise OverlayError(
                f"this needs the patch {patch.name}, which is {patch.state} "
                f"({patch.reason}). {fix}."
            )
    sys.path.insert(0, str(Series.default().overlay))


def enable_beside_stock(patch: str) -> None:
    """The same, for a benchmark that also runs the installed, unpatched code."""
    enable(patch)
    if patch in current_merge().names("upstream"):
        raise OverlayError(
            f"the installed vLLM has {patch} built in, so there is no stock code to "
            "compare with. Run this where an unmodified vLLM is installed."
        )
