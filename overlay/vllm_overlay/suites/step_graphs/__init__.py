# SPDX-License-Identifier: Apache-2.0
"""`step-graphs`: the host's time for a decode step."""
