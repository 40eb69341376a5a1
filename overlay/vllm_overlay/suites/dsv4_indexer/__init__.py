# SPDX-License-Identifier: Apache-2.0
"""`dsv4-indexer`: one indexer call on each route."""
