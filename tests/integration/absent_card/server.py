# SPDX-License-Identifier: Apache-2.0
"""`vllm serve` on an absent H200 whose graphs replay, for a small dense model.

python -m tests.integration.absent_card.server serve MODEL OPTIONS
"""

import gc
import os

from tests.integration.absent_card import recording

if __name__ == "__main__":
    gc.set_threshold(100_000)
    # The engine's process inherits the card.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    recording.install()
    from vllm.entrypoints.cli.main import main

    main()
