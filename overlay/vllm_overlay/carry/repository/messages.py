# SPDX-License-Identifier: Apache-2.0
"""Commit messages and their trailers, in a patch file and in a checkout.

A patch file lists its new files in `Ships:` trailers. Its commit holds those files
instead, and has a trailer with the patch's name.
"""

import re
from dataclasses import replace
from email.utils import parsedate_to_datetime

from vllm_overlay.carry.repository.git import EMAIL, NAME, Commit, Git, Header
from vllm_overlay.carry.repository.scratch import ScratchRepository
from vllm_overlay.core.patch import SINCE, Patch, trailers
from vllm_overlay.core.text import decode, encode

APPLIED = "Overlay-Patch"
REVERTED = "Overlay-Revert"


def header_of(patch: Patch, scratch: ScratchRepository) -> Header:
    """Read the patch's mail header and message, as `git am` would."""
    body, diff = scratch.root / ".git/message", scratch.root / ".git/diff"
    mail = encode(patch.unsigned.lstrip())
    if not re.match(rb"From[ :]|Subject:|Date:", mail):
        mail = b"Subject: %s\n\n%s" % (encode(patch.name), mail)
    found = scratch.text("mailinfo", "-b", body, diff, stdin=mail)
    fields = dict(re.findall(r"^(\w+): (.*)$", found, re.MULTILINE))
    try:
        moment = parsedate_to_datetime(fields.get("Date", ""))
        date = f"{int(moment.timestamp())} {moment.strftime('%z') or '+0000'}"
    except ValueError:
        date = ""
    message = f"{fields.get('Subject') or patch.name}\n\n{decode(body.read_bytes())}"
    header = Header(
        message, fields.get("Author") or NAME, fields.get("Email") or EMAIL, date
    )
    return without_listings(header)


def without_listings(header: Header) -> Header:
    """Remove the trailers that only a patch file has, and that `export` writes."""
    message = SINCE.sub("", f"{header.message}\n")
    return without(replace(header, message=message), "Ships")


def without(header: Header, *keys: str) -> Header:
    """Remove the trailers with these keys."""
    line = re.compile(rf"^[ \t]*({'|'.join(keys)}):.*\n?", re.MULTILINE | re.IGNORECASE)
    return replace(header, message=line.sub("", header.message).strip())


def with_trailers(header: Header, key: str, *values: str) -> Header:
    _, gap, last = header.message.rpartition("\n\n")
    has_some = gap and all(re.match(r"[\w-]+: ", line) for line in last.splitlines())
    lines = "".join(f"\n{key}: {value}" for value in values)
    message = header.message + ("" if has_some else "\n") + lines
    return replace(header, message=message.strip())


def applied_commits(git: Git) -> dict[str, Commit]:
    """The commit of each patch that was applied and not reverted, newest first."""
    newest: dict[str, Commit | None] = {}
    pattern = f"--grep=^({APPLIED}|{REVERTED}):"
    for commit in git.commits("--extended-regexp", pattern, "HEAD"):
        for name in trailers(commit.header.message, REVERTED):
            newest.setdefault(name, None)
        for name in reversed(trailers(commit.header.message, APPLIED)):
            newest.setdefault(name, commit)
    return {name: commit for name, commit in newest.items() if commit}
