# SPDX-License-Identifier: Apache-2.0
"""`readiness`: the summary of the fast paths, and those that are required."""
