# SPDX-License-Identifier: Apache-2.0
"""`msa-planner`: MiniMax-M3's planner, built alone and compared with stock's."""

CHECKS_ON = (90, 100, 103)
