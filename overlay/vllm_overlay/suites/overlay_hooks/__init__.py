# SPDX-License-Identifier: Apache-2.0
"""`overlay-hooks`: the compile cache key, and the cost of the shim."""
