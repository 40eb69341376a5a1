# SPDX-License-Identifier: Apache-2.0
"""Convert between the patch set's files and the commits of a checkout."""
