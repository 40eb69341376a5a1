# SPDX-License-Identifier: Apache-2.0
"""A gated delta net's convolution, recurrence and gated norm, for one token each."""
