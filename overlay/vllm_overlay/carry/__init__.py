# SPDX-License-Identifier: Apache-2.0
"""Carry the patches with git: apply them to a checkout, export edits, and rebase."""
