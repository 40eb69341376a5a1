# SPDX-License-Identifier: Apache-2.0
"""Paged attention for a few requests with a few queries each."""
