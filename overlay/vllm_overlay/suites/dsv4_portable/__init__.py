# SPDX-License-Identifier: Apache-2.0
"""`dsv4-portable`: its kernels, and a small model against Transformers."""

CHECKS_ON = (80, 86, 89, 90)
