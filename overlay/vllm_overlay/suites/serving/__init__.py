# SPDX-License-Identifier: Apache-2.0
"""`bench serve`: the whole patch set in a real server, against stock."""
