# SPDX-License-Identifier: Apache-2.0
"""`metrics`: the fast paths' states and steps, for Prometheus."""
