# SPDX-License-Identifier: Apache-2.0
"""`draft-head`: a drafter's LM head."""
