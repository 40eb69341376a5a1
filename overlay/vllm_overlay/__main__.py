# SPDX-License-Identifier: Apache-2.0
"""`python -m vllm_overlay`."""

import os
import sys

from vllm_overlay.commands.cli import main

if __name__ == "__main__":
    # `-m` puts the working directory first, where a vLLM checkout would be taken
    # for the installed package. The `vllm` command does not look there.
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        del sys.path[0]
    sys.exit(main())
