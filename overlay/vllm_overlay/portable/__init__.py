# SPDX-License-Identifier: Apache-2.0
"""Checks of DeepSeek-V4's path for GPUs without DeepGEMM and FlashMLA."""
