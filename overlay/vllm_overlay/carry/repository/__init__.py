# SPDX-License-Identifier: Apache-2.0
"""Git repositories: the user's checkout, our scratch copies, and safe writes."""
