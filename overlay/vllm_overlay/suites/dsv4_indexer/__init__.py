# SPDX-License-Identifier: Apache-2.0
"""`dsv4-indexer`: one indexer call on each route."""

CHECKS_ON = (80, 86, 89, 90)
