# SPDX-License-Identifier: Apache-2.0
"""What the kernels in CUDA source share: their compiler, and their instructions."""
