# SPDX-License-Identifier: Apache-2.0
"""Benchmarks. Each times stock and the overlay in turns, in one run."""
