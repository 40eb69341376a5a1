# SPDX-License-Identifier: Apache-2.0
"""Tell which patches the installed vLLM already has."""

from contextlib import suppress

from vllm_overlay.core.applier import Changes, Read, apply_diffs
from vllm_overlay.core.diff import undoing
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.evidence import is_missing
from vllm_overlay.core.install import Install
from vllm_overlay.core.payload import Payload


def changed(install: Install, changes: Changes) -> Read:
    """Read the install's files as they are after these changes."""
    return lambda path: changes[path] if path in changes else install.read(path)


def reversible(
    install: Install, payloads: dict[str, Payload], private: set[str]
) -> set[str]:
    """Name the patches that can be taken back out of the install, last one first."""
    names = set()
    peeled: Changes = {}
    read = changed(install, peeled)
    for name, payload in reversed(payloads.items()):
        proven = _has_files(install, payload)
        undo = undoing(payload.diffs)
        with suppress(OverlayError):
            # A private patch has not been tested on this vLLM. Its new lines may be
            # those of a similar block elsewhere in the file.
            without = apply_diffs(undo, read, headings=name in private and not proven)
            if proven or not is_missing(payload.diffs, read):
                peeled.update(without)
                names.add(name)
    return names


def still_fits(install: Install, payload: Payload, changes: Changes) -> bool:
    """A reversible patch may undo an earlier one that is being applied."""
    return not _has_files(install, payload) and is_missing(
        payload.diffs, changed(install, changes)
    )


def _has_files(install: Install, payload: Payload) -> bool:
    """A patch can fit both ways. Its new files then show that it is there."""
    return bool(payload.files) and None not in map(install.read, payload.files)
