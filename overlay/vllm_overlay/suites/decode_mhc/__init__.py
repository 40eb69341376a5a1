# SPDX-License-Identifier: Apache-2.0
"""`decode-mhc`: a check, a benchmark and its figures."""

CHECKS_ON = (90,)
