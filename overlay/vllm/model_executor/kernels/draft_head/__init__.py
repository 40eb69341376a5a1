# SPDX-License-Identifier: Apache-2.0
"""A drafter's logits from a 4-bit copy of its LM head, with the likeliest exact."""
