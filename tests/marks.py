# SPDX-License-Identifier: Apache-2.0
"""Marks for single cases of a parametrized test."""

import pytest


def full(*values):
    """A slow case, which runs only with `--full`."""
    return pytest.param(*values, marks=pytest.mark.full)
