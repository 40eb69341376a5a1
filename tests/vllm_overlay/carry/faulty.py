# SPDX-License-Identifier: Apache-2.0
"""Run `vllm-overlay`, and kill it or fill the disk just before one of its writes.

python faulty.py kill|full NUMBER DIRECTORY ARGUMENT...

Only writes below DIRECTORY count. The last line of output is how many there were.
"""

import errno
import os
import signal
import sys

from vllm_overlay.commands.cli import main

NEED_SPACE = ("open", "os.mkdir", "os.link")
WRITES = (*NEED_SPACE, "os.rename", "os.remove", "os.rmdir", "os.chmod")
fault, number, directory, *arguments = sys.argv[1:]
writes = 0


def watch(event, details):
    global writes
    if event not in WRITES or not str(details[0]).startswith(directory):
        return
    if event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR):
        return
    if event == "os.mkdir" and os.path.isdir(details[0]):
        return
    writes += 1
    if fault == "kill" and writes == int(number):
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "full" and writes >= int(number) and event in NEED_SPACE:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


sys.addaudithook(watch)
status = main(arguments)
print(writes)
sys.exit(status)
