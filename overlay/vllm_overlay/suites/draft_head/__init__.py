# SPDX-License-Identifier: Apache-2.0
"""`draft-head`: a drafter's LM head."""

CHECKS_ON = (90,)
SERVES_OTHER_GPUS = True
