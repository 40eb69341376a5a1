# SPDX-License-Identifier: Apache-2.0
"""Popular models, which `explain` knows by name and the docs list."""
