# SPDX-License-Identifier: Apache-2.0
"""Inputs, reference results and calibration for the `moe-dispatch` patch."""
