# SPDX-License-Identifier: Apache-2.0
"""`step-fusions`: a check, and its line in the README."""

CHECKS_ON = (90,)
SERVES_OTHER_GPUS = True
