# SPDX-License-Identifier: Apache-2.0
"""Read someone's change, and merge it onto the vLLM that is served here."""
