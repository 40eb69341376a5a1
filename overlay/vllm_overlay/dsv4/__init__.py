# SPDX-License-Identifier: Apache-2.0
"""Inputs and checks for the DeepSeek-V4 patches."""
