# SPDX-License-Identifier: Apache-2.0
"""The steps of a rebase: fetch, cherry-pick, check the API, and report."""
