# SPDX-License-Identifier: Apache-2.0
"""`linear-gemv`: a check, a benchmark and its figures."""

CHECKS_ON = (90,)
SERVES_OTHER_GPUS = True
