# SPDX-License-Identifier: Apache-2.0
"""Inputs, an oracle and checks for the sparse attention indexer's decode routes."""
