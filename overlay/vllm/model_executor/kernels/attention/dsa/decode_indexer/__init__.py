# SPDX-License-Identifier: Apache-2.0
"""Faster and more portable decode routes for the DeepSeek sparse attention indexer."""
