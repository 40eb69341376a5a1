# SPDX-License-Identifier: Apache-2.0
"""`linear-gemv`: a check and a benchmark."""

CHECKS_ON = (90,)
