# SPDX-License-Identifier: Apache-2.0
"""`calibrate MODEL`, on a card that need not be there: probes MODEL RANKS OPTIONS"""

import json
import sys

from tests.integration.moe_block import loading
from vllm_overlay.suites.moe_dispatch.layers import Engine, calibrate_model


def layers(model, options):
    loading.prepare_card()
    from tests.integration.absent_card import hopper
    from vllm_overlay.suites.moe_dispatch.layers_probe import Probe

    if not loading.HAS_CARD:
        hopper.skip_trials({"winning": (1, 2, 4)})
    return Probe(model, options)


if __name__ == "__main__":
    Engine.probe = "tests.integration.moe_block.probes:layers"
    calibrate_model(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]))
