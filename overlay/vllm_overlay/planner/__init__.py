# SPDX-License-Identifier: Apache-2.0
"""Build MSA's planner alone, stock and patched, to compare and time the two."""
