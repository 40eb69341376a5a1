# SPDX-License-Identifier: Apache-2.0
"""`prefill-graphs`: steps that have a prefill in them."""
