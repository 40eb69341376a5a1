# SPDX-License-Identifier: Apache-2.0
"""`moe-dispatch`: inputs, an FP32 reference, benchmarks and calibration."""

CHECKS_ON = (89, 90)
SERVES_OTHER_GPUS = True
