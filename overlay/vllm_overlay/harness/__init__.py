# SPDX-License-Identifier: Apache-2.0
"""What checks and benchmarks share: timing, servers, reports and CPU emulation.

Nothing here knows a particular patch.
"""
