# SPDX-License-Identifier: Apache-2.0
"""`context-buckets`: which decode graphs are captured, and what they save."""
