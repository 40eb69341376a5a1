# SPDX-License-Identifier: Apache-2.0
"""DeepSeek-V4's hyper-connections (mHC) between two sublayers, for a few tokens."""
