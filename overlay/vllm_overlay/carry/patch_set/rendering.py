# SPDX-License-Identifier: Apache-2.0
"""Write parsed diffs in git's own form, whichever program they came from."""

import re
from collections.abc import Iterable, Iterator

from vllm_overlay.core.diff import FileDiff
from vllm_overlay.core.text import encode

_MODES = {False: "100644", True: "100755"}


def render(diffs: Iterable[FileDiff]) -> bytes:
    return encode("".join(line for diff in diffs for line in _lines(diff)))


def _lines(diff: FileDiff) -> Iterator[str]:
    old, new = _quoted(f"a/{diff.source or diff.path}"), _quoted(f"b/{diff.path}")
    yield f"diff --git {old} {new}\n"
    mode = _MODES[bool(diff.executable)]
    if diff.creates or diff.deletes:
        yield f"{'new' if diff.creates else 'deleted'} file mode {mode}\n"
    elif diff.executable is not None:
        yield f"old mode {_MODES[not diff.executable]}\nnew mode {mode}\n"
    if diff.source:
        yield f"rename from {_quoted(diff.source)}\nrename to {_quoted(diff.path)}\n"
    if diff.hunks:
        yield f"--- {'/dev/null' if diff.creates else old}\n"
        yield f"+++ {'/dev/null' if diff.deletes else new}\n"
    for hunk in diff.hunks:
        before = f"{hunk.old_start},{len(hunk.old)}"
        yield f"@@ -{before} +{hunk.new_start},{len(hunk.new)} @@\n"
        for tag, text in hunk.lines:
            yield tag + text
            if not text.endswith("\n"):
                yield "\n\\ No newline at end of file\n"


def _quoted(path: str) -> str:
    escaped = re.sub(rb"[^\w./+-]", lambda byte: b"\\%03o" % byte[0][0], encode(path))
    return path if escaped == encode(path) else f'"{escaped.decode()}"'
