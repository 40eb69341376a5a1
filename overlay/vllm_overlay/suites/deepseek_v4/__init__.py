# SPDX-License-Identifier: Apache-2.0
"""The DeepSeek-V4 model and engines that several patches' suites use."""
