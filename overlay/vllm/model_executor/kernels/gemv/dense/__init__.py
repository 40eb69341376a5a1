# SPDX-License-Identifier: Apache-2.0
"""The GEMV for linear layers."""
