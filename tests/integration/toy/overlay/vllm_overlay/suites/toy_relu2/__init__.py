# SPDX-License-Identifier: Apache-2.0
"""`toy-relu2`."""
