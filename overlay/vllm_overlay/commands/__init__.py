# SPDX-License-Identifier: Apache-2.0
"""The command line: arguments, output, and finding each patch's suite."""
